"""Put two-way questions to an OpenAI-compatible endpoint."""

import functools
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from jaxrl_llm import _urls
from jaxrl_llm.errors import InputError, require
from jaxrl_llm.rewards import _extras
from jaxrl_llm.rewards._reading import content_text, marked_content, reply

_HOPELESS = 24  # failures in a row, after which the rest of a batch is not sent
_OPENAI = re.compile(r"https://([a-z]+\.)?api\.openai\.com(:443)?(/.*)?", re.IGNORECASE)
_OPENAI_KEY = "OPENAI_API_KEY"
_PLAIN_HEADERS = ("accept", "content-type", "user-agent")


def _verdict(text: str, options: tuple[str, str]) -> float | None:
    """The option in a box or tags, or else on the last or first line.

    A line that names both options must open with the one that it chooses.
    """
    either = "|".join(options)
    better = rf"(?:response\W+)?({either})\W+is better\b(?! (?:at|in|on|for)\b|.*\bbut\b)"
    plain = rf"(?i)^\W*(?:({either})(?:\W*$|\**\.)|{better})"
    pause = r"[*,:;!)\]]| ?[\u2013\u2014]| -+ | \(| (?:because|it|the response)\b"
    loose = rf"(?i)^\W*({either})(?:{pause})|(?::|\bis|\bresponse)\W+({either})\W*$"
    marked = marked_content(text)
    lines = re.sub(
        r"\\(?:text|math)\w*", "", reply(text) if marked is None else marked
    ).splitlines()
    for line in lines[-1:] + lines[:1]:
        both = all(re.search(rf"\b{x}\b|(?i:response {x}\b)", line) for x in options)
        if found := re.search(plain, line) or (not both and re.search(loose, line)):
            return float((found[1] or found[2]).lower() == options[0].lower())
    return None


class Endpoint:
    """Answers with 1 for the first option, 0 for the second, and None if the request failed."""

    def __init__(
        self,
        model: str,
        url: str,
        key_env: str | None,
        timeout: float,
        retries: int,
        concurrency: int,
    ) -> None:
        require(
            re.fullmatch(r"https?://(\[[\da-fA-F:]+\]|[\w.-]+)(:\d+)?(/[^\s@?#]*)?", url),
            "The judge's URL must look like https://HOST/v1, with no password or query in it. "
            "A key goes in the environment.",
        )
        require(
            _urls.HIDDEN not in url,
            f"A part of the judge's URL {_urls.public(url)} was not stored, since it may be a "
            "secret. Give the whole of it with --judge-url.",
        )
        require(
            timeout > 0 and retries >= 0 and concurrency >= 1,
            "The judge needs a timeout above 0, 0 or more retries and a concurrency of 1 or more.",
        )
        is_openai = bool(_OPENAI.fullmatch(url))
        key_env = key_env or (_OPENAI_KEY if is_openai else None)
        key = os.environ.get(key_env, "").strip() if key_env else ""
        require(
            key or key_env in (None, _OPENAI_KEY),
            "The environment variable named for the judge's key is not set. Export it, and give "
            "its name, not the key.",
        )
        require(re.fullmatch(r"[ -~]*", key), f"{key_env} holds characters that no key has.")
        self._openai = _extras.load("openai", "judge")
        self._client = self._openai.OpenAI(
            base_url=url, api_key=key or "unset", timeout=timeout, max_retries=retries
        )
        # The client also takes an organisation, a project and other headers from the environment.
        ambient = [x for x in self._client.default_headers if x.lower() not in _PLAIN_HEADERS]
        self._omitted = {} if is_openai else dict.fromkeys(ambient, self._openai.Omit())
        self._model, self._url, self._threads = model, _urls.public(url), concurrency
        about_the_key = (
            f"Check the key in the environment variable {key_env}."
            if key_env
            else "No key was sent. Name the environment variable that holds it with "
            "--judge-key-env, or key_env in Python."
        )
        self._fixes = {
            **dict.fromkeys((401, 403), about_the_key),
            404: "Check the model's name, and the URL, which often ends in /v1.",
        }
        self._sampling = {"temperature": 0}

    def _complete(self, question: str) -> str:
        request = {"model": self._model, "messages": [{"role": "user", "content": question}]}
        headers = self._omitted and self._omitted | {
            "Authorization": f"Bearer {self._client.api_key}"
        }
        create = functools.partial(self._client.chat.completions.create, extra_headers=headers)
        try:
            reply = create(**request, **self._sampling)
        except self._openai.BadRequestError as error:
            if error.param != "temperature":
                raise
            self._sampling = {}  # reasoning models allow only their own
            reply = create(**request)
        return content_text(reply.choices[0].message.content)

    def __call__(self, questions: Sequence[str], options: tuple[str, str]) -> list[float | None]:
        failures: list[str] = []  # never the server's own words, which may quote the key

        def ask(question: str) -> float | None:
            try:
                text = self._complete(question)
            except (self._openai.APIError, AttributeError, LookupError, TypeError, ValueError) as e:
                status = getattr(e, "status_code", 0)
                known = isinstance(e, self._openai.APIError)
                cause = f"HTTP {status}" if status else str(e) if known else "not a chat completion"
                failures.append(cause)
                in_a_row = sum(x != "HTTP 400" for x in failures)  # 400: one question was too long
                if (
                    status in self._fixes
                    or in_a_row >= _HOPELESS
                    or len(failures) == len(questions)
                ):
                    fix = self._fixes.get(status, "Check the server, the URL and the timeout.")
                    raise InputError(
                        f"The judge {self._model} at {self._url} failed ({cause.rstrip('.')}). "
                        + fix
                    ) from None
                return None
            failures.clear()
            return _verdict(text, options)

        with ThreadPoolExecutor(self._threads) as threads:
            return list(threads.map(ask, questions))
