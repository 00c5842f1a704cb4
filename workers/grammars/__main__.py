"""The daemon's grammar compiler: tries each grammar in a fork that the kernel holds to its limits.

llguidance's own limits leave out the time and the stack that a grammar takes, and no thread can be
stopped. This takes PARENT_PID, a file that holds the Spec, and a socket. Each message there brings
another socket, on which a GrammarTrial comes in and its CompileGrammarResponse goes out.
"""

import os
import resource
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import psutil

from stepring._shared.die_with_parent import die_with
from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import GrammarTrial, Spec
from workers.children import exit_after
from workers.errors import Refusal
from workers.grammars import matchers
from workers.grammars.translate import to_lark

STACK_BYTES = 1 << 20  # well below that of any thread of a worker
MAX_CAUSE = 500


def main(parent: int, spec_fd: int, daemon_fd: int) -> None:
    die_with(parent)
    spec = Spec.FromString(os.pread(spec_fd, os.fstat(spec_fd).st_size, 0))
    matchers.new_matcher("start: %json {}", spec.vocabulary)  # builds what every fork needs
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so the kernel reaps them
    daemon, own = socket.socket(fileno=daemon_fd), os.getpid()
    while fds := socket.recv_fds(daemon, 1, 1)[1]:
        with socket.socket(fileno=fds[0]) as job:
            if not os.fork():
                daemon.close()
                exit_after(partial(_answer, job, spec, own))


def _answer(job: socket.socket, spec: Spec, parent: int) -> None:
    """A short trial spares the second fork. If it passes a limit, it dies and gives no answer."""
    die_with(parent)
    trial = GrammarTrial.FromString(job.makefile("rb").read())
    if trial.cpu_seconds < spec.limits.max_grammar_seconds:
        answer = _within_limits(trial, spec, parent).SerializeToString()
        signal.setitimer(signal.ITIMER_PROF, 0)
    else:
        answer = _oversee(trial, spec)
    with suppress(ConnectionError):  # the daemon has given up
        job.sendall(answer)
        job.shutdown(socket.SHUT_WR)  # an exit takes milliseconds


def _oversee(trial: GrammarTrial, spec: Spec) -> bytes:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    own = os.getpid()
    with os.fdopen(os.memfd_create("grammar"), "w+b", buffering=0) as result:
        if not (pid := os.fork()):
            exit_after(lambda: result.write(_within_limits(trial, spec, own).SerializeToString()))
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        result.seek(0)
        return _killed(code, trial, spec).SerializeToString() if code else result.read()


def _within_limits(trial: GrammarTrial, spec: Spec, parent: int) -> pb.CompileGrammarResponse:
    die_with(parent)
    most = psutil.Process().memory_info().data + spec.limits.max_grammar_memory_bytes
    resource.setrlimit(resource.RLIMIT_DATA, (most, most))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, trial.cpu_seconds)
    threading.stack_size(STACK_BYTES)
    try:
        compiled = ThreadPoolExecutor(1).submit(_compile, trial.grammar, spec).result()
    except Refusal as refusal:
        return _refused(refusal)
    return pb.CompileGrammarResponse(grammar=compiled)


def _compile(grammar: pb.Grammar, spec: Spec) -> pb.Grammar:
    field, vocabulary = _field_of(grammar), spec.vocabulary
    if grammar.HasField("compiled"):
        lark = matchers.unseal(grammar.compiled, vocabulary)[1]
    else:
        try:
            lark = to_lark(grammar, spec)
        except (RecursionError, MemoryError):
            why = "is nested too deeply, or too large"
            raise Refusal(field, why, pb.CODE_RESOURCE_EXHAUSTED) from None
        except Exception as error:  # JSON of the wrong shape and the GBNF reader may raise anything
            raise Refusal(field, str(error)[:MAX_CAUSE]) from None
    try:
        matcher = matchers.new_matcher(lark, vocabulary)
    except ValueError as error:  # such as half of a surrogate pair
        raise Refusal(field, str(error)[:MAX_CAUSE]) from None
    matcher.compute_bitmask()
    matchers.check(matcher, field)
    compiled = matchers.seal(lark, vocabulary)
    return pb.Grammar(compiled=compiled, includes_thinking=grammar.includes_thinking)


def _killed(code: int, trial: GrammarTrial, spec: Spec) -> pb.CompileGrammarResponse:
    field = _field_of(trial.grammar)
    if code == -signal.SIGPROF:
        why = f"takes over max_grammar_seconds, {trial.cpu_seconds:g}, to compile"
        return _refused(Refusal(field, why, pb.CODE_RESOURCE_EXHAUSTED))
    if code == -signal.SIGKILL:
        return _refused(Refusal(field, "its compiler was killed", pb.CODE_UNAVAILABLE))
    why = f"takes over max_grammar_memory_bytes, {spec.limits.max_grammar_memory_bytes}, to compile"
    if code == -signal.SIGSEGV:
        why = "is nested too deeply"
    return _refused(Refusal(field, why, pb.CODE_RESOURCE_EXHAUSTED))


def _field_of(grammar: pb.Grammar) -> str:
    return ".".join(filter(None, [matchers.FIELD, grammar.WhichOneof("kind")]))


def _refused(refusal: Refusal) -> pb.CompileGrammarResponse:
    message = str(refusal).encode(errors="replace").decode()
    error = pb.Error(code=refusal.code, message=message, field=refusal.field)
    return pb.CompileGrammarResponse(error=error)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
