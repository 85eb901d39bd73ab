"""The environment that a command gets: a list of harmless names, since a secret can have any."""

import os
from collections.abc import Iterable
from pathlib import Path

# Proxy and package-index addresses are left out, because they often hold a password.
_ALLOWED = (
    "HOME", "LOGNAME", "NO_COLOR", "PATH", "SHELL", "TERM", "TZ", "USER",
    "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_DIRS", "XDG_DATA_HOME", "XDG_STATE_HOME",

    "LANG", "LANGUAGE", "LC_ALL", "LC_COLLATE", "LC_CTYPE", "LC_MESSAGES", "LC_MONETARY",
    "LC_NUMERIC", "LC_TIME", "LOCALE_ARCHIVE",

    "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "NIX_SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "PIP_CERT",
    "REQUESTS_CA_BUNDLE", "SSL_CERT_DIR", "SSL_CERT_FILE",

    "ANDROID_HOME", "ASDF_DATA_DIR", "BUN_INSTALL", "CARGO_HOME", "CARGO_TARGET_DIR", "CC",
    "CMAKE_PREFIX_PATH", "CONDA_PREFIX", "CPATH", "CUDA_HOME", "CXX", "DEVELOPER_DIR",
    "DOTNET_ROOT", "GEM_HOME", "GEM_PATH", "GOBIN", "GOCACHE", "GOMODCACHE", "GOPATH", "GOROOT",
    "GRADLE_USER_HOME", "JAVA_HOME", "LD_LIBRARY_PATH", "LIBRARY_PATH", "MAVEN_HOME", "NODE_PATH",
    "NVM_DIR", "PKG_CONFIG_PATH", "PNPM_HOME", "PYENV_ROOT", "PYENV_VERSION", "PYTHONPATH",
    "RBENV_ROOT", "RUSTUP_HOME", "RUSTUP_TOOLCHAIN", "SDKROOT", "VIRTUAL_ENV",
)  # fmt: skip


def command_environment(passed: Iterable[str], temp: Path) -> dict[str, str]:
    present = set(os.environ).intersection((*_ALLOWED, *passed))
    return {name: os.environ[name] for name in present} | {"TMPDIR": str(temp)}
