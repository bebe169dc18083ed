"""The formats of providers and frameworks, which reach us inside spans' attributes and through the meter."""
