import argparse
import gc
import logging
import os
import signal
import socket
import ssl
from collections.abc import Sequence

import uvloop

from executor import systemd
from executor.address import Address
from executor.cli.listings import listing
from executor.cli.log_flags import add_log_flags
from executor.cli.remote_code import add_trust_flag, keep_torch_out
from executor.cli.target import add_tls, address, ranged, tls_of
from executor.errors import ConfigError, fault_for
from executor.logs import logging_to_stderr
from executor.model.template_file import read_template
from executor.signals import stop_signals
from executor.tasks import background_tasks
from stepring import discovery
from stepring.gateway.fleet import Fleet
from stepring.gateway.routing import WAIT_SECONDS, Router

try:
    from stepring.gateway.app import MAX_BODY_BYTES, MAX_REQUESTS, create_app
    from stepring.gateway.server import DRAIN_SECONDS, Server
except ModuleNotFoundError as error:
    raise SystemExit(
        f"stepring gateway: {error.name} is missing; install stepring with its `gateway` extra"
    ) from None

DEFAULT_LISTEN = "127.0.0.1:8000"
# Between collections. Python's 700 would start several in each step of a few hundred streams.
YOUNG_OBJECTS = 20_000


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> int:
    add = parser.add_argument
    default = f"default {discovery.HOW}"
    several = "dns:NAME:PORT is each address of a name, file:PATH each line of a file; repeatable"
    for flag, what in (
        ("--target", f"a daemon that generates ({default})"),
        ("--prefill", "a daemon that computes prompts for the targets"),
    ):
        text = f"{what}; {several}"
        add(flag, metavar="ADDR", type=_listing_text, action="append", default=[], help=text)
    add(
        "--listen",
        metavar="ADDR",
        type=address,
        default=DEFAULT_LISTEN,
        help=f"host:port or unix:PATH (default {DEFAULT_LISTEN})",
    )
    add(
        "--api-key",
        metavar="KEY",
        type=str.strip,
        default=os.environ.get("STEPRING_API_KEY"),
        help="what clients must send (default STEPRING_API_KEY, which `ps` does not show)",
    )
    add("--https-cert", metavar="FILE", help="the PEM certificate to serve HTTPS with")
    add("--https-key", metavar="FILE", help="its PEM key, unless that is in the same file")
    add("--insecure", action="store_true", help="allow other machines without HTTPS and a key")
    add(
        "--max-requests",
        metavar="N",
        type=ranged(int, 1, 2**31),
        default=MAX_REQUESTS,
        help=f"choices that may run or wait, before 429 (default {MAX_REQUESTS})",
    )
    add(
        "--max-body-bytes",
        metavar="N",
        type=ranged(int, 1, 2**31),
        default=MAX_BODY_BYTES,
        help=f"of a request, before 413 (default {MAX_BODY_BYTES})",
    )
    add(
        "--wait",
        metavar="S",
        type=ranged(float, 0, 10**6),
        default=WAIT_SECONDS,
        help=f"seconds that a request waits for a target to be up (default {WAIT_SECONDS:g})",
    )
    add(
        "--drain-timeout",
        metavar="S",
        type=ranged(float, 0, 10**6),
        default=DRAIN_SECONDS,
        help=f"seconds for open requests to finish on SIGTERM (default {DRAIN_SECONDS:g})",
    )
    add(
        "--drain-delay",
        metavar="S",
        type=ranged(float, 0, 10**6),
        default=0,
        help="seconds before that in which it still listens, while /health is 503 (default 0)",
    )
    add("--chat-template", metavar="FILE", help="a Jinja file to use in place of every model's")
    add_log_flags(parser)
    add_tls(parser)
    add_trust_flag(parser)
    flags = parser.parse_args(arguments)
    keep_torch_out(flags)
    if not flags.target:
        try:
            flags.target = [_listing_text(discovery.default_target())]
        except argparse.ArgumentTypeError as error:
            raise ConfigError(f"STEPRING_TARGET: {error}") from None
    _check(flags)
    flags.chat_template = read_template(flags.chat_template)
    with (
        logging_to_stderr(flags.log_format, flags.log_level),
        Address.parse(flags.listen).listening() as listener,
    ):
        uvloop.run(_serve(flags, listener))
    return 0


def _listing_text(text: str) -> str:
    return str(listing(text))


def _check(flags: argparse.Namespace) -> None:
    daemons = [*flags.target, *flags.prefill]
    if twice := next((each for each in daemons if daemons.count(each) > 1), None):
        raise ConfigError(f"{twice} is given twice")
    if tls := tls_of(flags):
        tls.client_credentials()  # which refuses bad files
    if flags.api_key == "":
        raise ConfigError("the API key is empty; set one, or unset it to serve without")
    is_guarded = flags.https_cert and flags.api_key
    if not (Address.parse(flags.listen).is_local or is_guarded or flags.insecure):
        raise ConfigError(
            f"{flags.listen} can be reached from other machines; set --https-cert and an API key, "
            "or --insecure on a trusted network"
        )
    if flags.https_cert or flags.https_key:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(flags.https_cert or "", flags.https_key, password="")
        except OSError as error:
            raise fault_for(error)(
                "--https-cert must be a PEM certificate, and --https-key its unencrypted PEM key: "
                f"{error.strerror}"
            ) from None


async def _serve(flags: argparse.Namespace, listener: socket.socket) -> None:
    tls = tls_of(flags)
    targets, prefills = (
        Fleet([listing(each, bool(tls)) for each in given], tls)
        for given in (flags.target, flags.prefill)
    )
    async with targets.running(), prefills.running(), background_tasks() as spawn:
        router = Router(targets, prefills if flags.prefill else (), flags.wait)
        app = create_app(
            router,
            api_key=flags.api_key,
            max_requests=flags.max_requests,
            max_body_bytes=flags.max_body_bytes,
            trust_remote_code=flags.trust_remote_code,
            chat_template=flags.chat_template,
        )
        server = Server(
            app,
            flags.drain_timeout,
            flags.drain_delay,
            ssl_certfile=flags.https_cert,
            ssl_keyfile=flags.https_key,
        )
        # Having drained, uvicorn raises the signal again, which would skip returning the leases.
        for number in stop_signals():
            signal.signal(number, server.handle_exit)
        bound = listener.getsockname()
        where = flags.listen if isinstance(bound, str) else Address(*bound[:2])
        logging.getLogger("stepring").info("listening on %s", where)
        spawn(systemd.report_gateway(lambda: router.is_up))
        spawn(systemd.feed_watchdog())
        gc.freeze()  # a collection that scanned the imports would leave the devices without steps
        gc.set_threshold(YOUNG_OBJECTS)
        await server.serve([listener])
