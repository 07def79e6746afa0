"""An SSL context arrives with every setting, or is refused."""

import shutil
import subprocess

import pytest

from tests.kernel import PRELUDE, Kernel

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")

HANDSHAKE = """
import contextlib, ssl
def handshake(client, server, name="localhost"):
    '''In memory. Returns the protocol and the client's name, or the error.'''
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(down, up, server_hostname=name), server.wrap_bio(up, down, True)
    try:
        for end in ends * 4:
            with contextlib.suppress(ssl.SSLWantReadError):
                end.do_handshake()
    except ssl.SSLError as error:
        return error.reason
    return ends[0].version(), ends[0].cipher()[0], ends[0].selected_alpn_protocol(), ends[1].getpeercert()["subject"]

client = ssl.create_default_context(cafile="localhost.pem")
client.load_cert_chain("caller.pem", "caller.key")
client.maximum_version = ssl.TLSVersion.TLSv1_2
client.set_ciphers("ECDHE-ECDSA-AES128-GCM-SHA256")
client.set_alpn_protocols(["h2"])
server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cadata=Path("caller.pem").read_text())
server.load_cert_chain(certfile="localhost.pem", keyfile="localhost.key")
server.verify_mode = ssl.CERT_REQUIRED
server.set_alpn_protocols(["h2"])
default = ssl.create_default_context()

def outcomes():
    return handshake(client, server), handshake(client, server, "other"), handshake(default, server)
"""


def make_certificates(folder):
    for name in "localhost", "caller":
        command = (
            f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 "
            f"-keyout {name}.key -out {name}.pem -subj /CN={name} -addext subjectAltName=DNS:{name} "
            "-addext keyUsage=critical,digitalSignature,keyCertSign"
        )
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)


def test_it_verifies_as_the_notebooks_does_or_is_refused(kernel):
    make_certificates(kernel.folder)
    kernel.run(HANDSHAKE)
    kernel.run("""
        expected = outcomes()
        assert expected[0][:3] == ("TLSv1.2", "ECDHE-ECDSA-AES128-GCM-SHA256", "h2"), expected
        assert expected[1:] == ("CERTIFICATE_VERIFY_FAILED",) * 2
        os.mkdir("elsewhere"), os.chdir("elsewhere")
        with mp.Pool(1) as pool:
            assert pool.apply(outcomes) == expected
        Path("../localhost.pem").write_text("another")
        with mp.Pool(1) as pool:
            error = error_of(pool.apply, outcomes)
        assert type(error) is mpnb.TransferError and "localhost.pem, which has changed" in str(error)
    """)


def test_one_from_before_loading_is_refused():
    with Kernel(load=False) as kernel:
        kernel.run("import ssl\ncontext = ssl.create_default_context()")
        kernel.run("%load_ext mpnb")
        kernel.run(PRELUDE)
        kernel.run("""
            with mp.Pool(1) as pool:
                assert "before mpnb was loaded" in str(error_of(pool.apply, lambda: context.verify_mode))
        """)
