"""The variables that `resolve_exec_env` handlers may give to a command."""

import re
from collections.abc import Iterable, Mapping

_DROPPED = re.compile(
    # These change which program runs, or load code into it.
    r"PATH|HOME|SHELL|ENV|IFS|CDPATH|PS4|SHELLOPTS|BASHOPTS|BASH_ENV|BASH_FUNC_.*|ZDOTDIR|LD_.*|DYLD_.*|GCONV_PATH"
    r"|NODE_OPTIONS|NODE_PATH|PYTHON.*|PERL5OPT|PERL5?LIB|RUBYOPT|RUBYLIB|JAVA_TOOL_OPTIONS|(JDK)?_JAVA_OPTIONS"
    r"|GIT_CONFIG(_.*)?|GIT_SSH(_COMMAND)?|GIT_EXEC_PATH|GIT_PROXY_COMMAND"
    # These send its traffic elsewhere, or change whom it trusts.
    r"|(.*_)?PROXY|SSL_CERT_.*|SSLKEYLOGFILE|OPENSSL_.*|.*_CA_BUNDLE|GIT_SSL_.*|NODE_EXTRA_CA_CERTS|NODE_TLS_.*"
    r"|PIP_CERT|PIP_TRUSTED_HOST|NPM_CONFIG_(CAFILE|STRICT_SSL)",
    re.IGNORECASE,
)


def merge_contributions(contributions: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """What the `resolve_exec_env` handlers gave, the later one winning, less what is malformed or unsafe."""
    return {
        name: value
        for contribution in contributions
        for name, value in contribution.items()
        if isinstance(name, str) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)
        if isinstance(value, str) and "\0" not in value and not _DROPPED.fullmatch(name)
    }
