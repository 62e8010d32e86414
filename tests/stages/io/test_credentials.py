"""What is masked in a URL, and what is not."""

import pytest

from stages.io.address import redact


@pytest.mark.parametrize(
    "text",
    [
        "https://shop.example/p?code=US&sortkey=price",
        "https://shop.example/p?code=SUMMER2024&key=blue&monkey=1&author=me&zip_code=10115&session=spring",
        "https://a.example/get?key=photos/2024/cat1.jpg&tokenizer=bpe&max_tokens=5&secretary=ann&design=sig",
        "https://a.example/list?pageToken=CgwI4x&X-Amz-SignedHeaders=host&SignatureVersion=2&token=",
        "ssh://git@host.example/repo and abfss://container1234567890@account.example/a",
    ],
)
def test_what_is_no_credential_is_kept_to_the_letter(text):
    assert redact(text) == text


@pytest.mark.parametrize(
    "name",
    [
        *("X-Amz-Signature", "X-Amz-Credential", "X-Amz-Security-Token", "AWSAccessKeyId", "Signature", "sig"),
        *("X-Goog-Signature", "X-Goog-Credential", "GoogleAccessId", "OSSAccessKeyId", "__token__", "hdnts"),
        *("token", "access_token", "private_token", "accessToken", "api_key", "apikey", "subscription-key"),
        *("client_secret", "password", "jwt", "jsessionid", "Authorization"),
    ],
)
def test_a_credential_is_masked_whatever_its_value(name):
    assert redact(f"https://a.example/b?w=5&{name}=word&h=6") == f"https://a.example/b?w=5&{name}=***&h=6"


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("https://me:word@a.example/b", "me:word"),
        ("https://ghp0123456789abcdefghij@a.example/b", "ghp0123456789abcdefghij"),
        ("https://a.example/map?key=AIzaSyD0a1b2c3d4e5f6g7h8&zoom=3", "AIzaSyD0a1b2c3d4e5f6g7h8"),
        ("https://a.example/api/f?code=Zm9vYmFy0123456789abcdefgh==", "Zm9vYmFy0123456789abcdefgh=="),
        ("See it (https://a.example/b?token=word), or not.", "word"),
        ("https://a.example/b?token=word,https://a.example/c?w=5", "word"),
    ],
)
def test_the_secret_alone_goes(text, secret):
    assert redact(text) == text.replace(secret, "***")
