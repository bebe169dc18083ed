"""Which parts of a text are masked as credentials."""

import pytest

from spanledger.ledger.privacy.credentials import masked, masked_json, masked_name

# The secret stands between the marks.
WITH_A_SECRET = """\
use sk-«proj-Ab1CdEfGhIjKlMnOp» here
sk-«ant-api03-AbCdEfGhIjKl_MnOp»
line\\nsk-«Ab1CdEfGhIjKlMnOp»
AIza«SyA1bCdEfGhIjKlMnOpQrStUvWxYz012345»
AKIA«ABCDEFGH2JKLMNOP»
ghp_«Ab1CdEfGhIjKlMnOpQrSt»
xoxb-«123456789012-abcdefABCDEF»
eyJ«hbGciOiJIUzI1NiJ9.eyJzdWIiOiJhZGEifQ.c2lnbmF0dXJl»
curl -H "Authorization: Bearer «abc.def-1»" https://a.example
authorization: Basic «YWRhOnB3»
send Bearer «abcdefghijklmnopqrs» along
Cookie: «sid=abc; theme=dark»
postgresql://app:«p@ss:word»@db.example/shop
redis://:«hunter»@cache
https://«abcdefghij0123456789»@git.example/x.git
https://a.example/v1?q=tea&api_key=«abc»&page=2
https://a.example/v1?key=«abc»
https://a.example/f?X-Amz-Signature=«abc»
OPENAI_API_KEY=«abc»
AWS_SECRET_ACCESS_KEY = «wJal/rXUt1nFEMI+K7»
Server=db;Pwd=«hunter»;Port=5
{"api_key": "«two words»", "n": 1}
{\\"access_token\\": \\"«abc»\\"}
{'client_secret': '«abc»'}
x-api-key: «abc123def»
my password is «hunter2»
password: «swordfish»
os.environ["API_KEY"] = "«abc»"
api_key: str = "«abc»"
PASSWORD    = '«abc»'
headers["Authorization"] = "Basic «YWRhOnB3»"
Authorization: ApiKey «abc»
My password is: «Zq8vT3mK»
my password is "«two words»"
**Password:** «Zq8vT3mK»
{"credentials": "«abc»"}
SECRET_KEY_BASE=«abc»
<password>«abc»</password>
api_key: «QwErTyUiOpAs»
password=«Tr0ub(4)dor»
mysql --password «abc» shop
postgres://u:«ab/cd»@h/db
hf_«AbCdEfGhIjKlMnOpQr»
the API key is `«Zq8vT3mK»`
'password' => '«abc»'
STRIPE_KEY=«Zq8vT3mK»
curl -u ada:«hunter» https://a.example
Authorization: Bot «Zq8vT3mK»
İİİ token=«abc»
APİ_KEY=«abc»
日本語 🙂 to\u212aen=«abc»
-----BEGIN RSA PRIVATE KEY-----« MIIE-vQ »-----END RSA PRIVATE KEY-----"""

WITHOUT_A_SECRET = """\
max_tokens=100, total_tokens: 1234567
token = next(words)
token=read_token(file)
if token == other:
def sign_in(password: str, token: Token) -> None:
The bearer of this letter knows the secret: patience.
a risk-free task-management-system-2024
sk-learn is a library
https://a.example:8443/users/ada@example.com
mailto:ada@example.com
key=value and primary_key=7
print("Invalid token: " + name + " at line")
OpenAI(api_key=api_key)
def sign_in(user, password=None):
pad_token=tokenizer.eos_token
password: string;
hf_hub_download_v2(x)
Reset password: https://example.com/reset
Prior authorization: 2024-05-01
http://localhost:3000?email=a@b.com
token = base64.b64encode(x)
docker run -u 1000:1000 app
SORT_KEY=name
Asian markets rose"""


@pytest.mark.parametrize("line", WITH_A_SECRET.splitlines())
def test_the_secret_goes_and_the_rest_stays(line):
    before, _, rest = line.partition("«")
    secret, _, after = rest.partition("»")
    expected = f"{before}***{after}"
    assert masked(before + secret + after) == masked(expected) == expected


@pytest.mark.parametrize("line", WITHOUT_A_SECRET.splitlines())
def test_what_only_resembles_one_stays(line):
    assert masked(line) == line


def test_fields_are_masked_by_their_names():
    given = {"login": [{"Password": 1234, "user": "ada"}], "max_tokens": 9, "url": "https://a:b@c", "token": None}
    expected = {"login": [{"Password": "***", "user": "ada"}], "max_tokens": 9, "url": "https://a:***@c", "token": None}
    assert masked_json(given) == expected


def test_names_that_differ_only_in_a_credential_stay_apart():
    one, other = masked_name("https://a.example?key=one"), masked_name("https://a.example?key=two")
    assert one != other
    assert one.startswith("https://a.example?key=***")
    assert masked_name(one) == one
