"""From a span to a fact.

reading.py    takes each span through the stages, in order
stages/       what is done to every span, whoever wrote it
producers/    a `Reader` for each instrumentation library, which the stages ask
payloads/     the messages, responses and usage objects that several producers put in attributes
values.py     single attribute values
"""
