"""The variables and files that point programs in the sandbox at the proxy and the CA bundle."""

from importlib import resources

FOLDER = ".hutch-network"

_NODE_PRELOAD = "node_proxy.cjs"
_BUNDLE = "authorities.pem"
_CA_BUNDLE_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT"),
    *("NODE_EXTRA_CA_CERTS", "DENO_CERT", "AWS_CA_BUNDLE", "CARGO_HTTP_CAINFO"),
)


def files(bundle: bytes) -> dict[str, bytes]:
    """What goes in `FOLDER`."""
    preload = resources.files("hutch._egress").joinpath(_NODE_PRELOAD).read_bytes()
    return {_NODE_PRELOAD: preload} | ({_BUNDLE: bundle} if bundle else {})


def variables(port: int, folder: str, *, has_bundle: bool, proxy_loopback: bool) -> dict[str, str]:
    url = f"http://127.0.0.1:{port}"
    # ALL_PROXY is not socks5h://, since httpx then fails without a package that it rarely has.
    env = dict.fromkeys(("http_proxy", "https_proxy", "all_proxy"), url)
    env["no_proxy"] = "" if proxy_loopback else "localhost,127.0.0.1,::1"
    env |= {name.upper(): value for name, value in env.items()}
    env |= {"HUTCH_SOCKS_PROXY": f"socks5h://127.0.0.1:{port}", "NODE_USE_ENV_PROXY": "1"}
    if has_bundle:
        env |= dict.fromkeys(_CA_BUNDLE_VARIABLES, f"{folder}/{_BUNDLE}")
    env["NODE_OPTIONS"] = f'--require "{folder}/{_NODE_PRELOAD}"'
    return env
