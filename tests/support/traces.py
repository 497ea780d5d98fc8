import ipaddress
import re


def contacted(trace):
    """Every address and port in strace's output, other than loopback's. A look-up in DNS counts wherever it goes."""
    found = re.findall(r'sin6?_port=htons\((\d+)\)[^"}]*"([0-9a-f.:]+)"', trace)
    assert found, "the trace shows no network call at all"
    addresses = {(ipaddress.ip_address(address.removeprefix("::ffff:")), int(port)) for port, address in found}
    return {(str(address), port) for address, port in addresses if not address.is_loopback or port == 53}
