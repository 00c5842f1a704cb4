"""One handler for each field of `Call.body` that a worker reads, under that field's name.

A handler only unpacks its call and packs the reply. The work is done elsewhere.
"""

from concurrent.futures import Future

from stepring.v1.executor_pb2 import PrepareImagesResponse
from stepring.v1.worker_pb2 import Call, Reply, Spec
from workers.engine.lora_manager import LoraManager
from workers.placement import Placement
from workers.rpc.profiler import Profiler
from workers.rpc.rank import Rank
from workers.rpc.step_handler import StepHandler
from workers.rpc.weights_update import WeightsUpdate


class Handlers:
    step_handler_type = StepHandler  # a cloud has its own

    def __init__(self, spec: Spec, placement: Placement) -> None:
        self.rank = rank = Rank(spec, placement)
        self._profiler = Profiler(spec.profile_dir, spec.device)
        self._steps = self.step_handler_type(rank, self._profiler)
        self.run = self._steps.run  # so a step goes straight from the serve loop to its handler
        self._lora = LoraManager(rank.backend)
        self._weights = WeightsUpdate(rank)

    # The step lane

    def host_store(self, call: Call) -> Reply:
        if self.rank.placement.rank:
            return Reply()
        return Reply(rendezvous=self.rank.rendezvous.host(call.host_store))

    def load(self, call: Call) -> Reply:
        return Reply(capacity=self.rank.load(call.load))

    def allocate(self, call: Call) -> Reply:
        return Reply(capacity=self.rank.allocate(call.allocate), health=self.rank.health())

    def survey_kv(self, call: Call) -> Reply:
        return Reply(counts=self.rank.kept.survey(call.survey_kv, self.rank.backend))

    def probe(self, call: Call) -> Reply:
        return Reply(not_finite=self._steps.probe(call.id))

    def leave(self, call: Call) -> Reply:
        self.rank.leave()
        return Reply(health=self.rank.health())

    def count_sequences(self, call: Call) -> Reply:
        return Reply(users=self.rank.runner.running)

    def load_weights(self, call: Call) -> Reply:
        self._weights.load(call.load_weights)
        return Reply()

    def settle_weights(self, call: Call) -> Reply:
        self._weights.settle(keeps_new=call.settle_weights)
        return Reply()

    def change_loras(self, call: Call) -> Reply:
        return self._lora.change(call.change_loras)

    def count_lora_users(self, call: Call) -> Reply:
        rank = self.rank
        return Reply(users=rank.runner.users(call.count_lora_users) if rank.leads_group else 0)

    def start_trace(self, call: Call) -> Reply:
        name = call.start_trace
        rank = name.first_rank + self.rank.placement.rank
        self._profiler.start(f"{name.prefix}_rank{rank}_{name.time}")
        return Reply()

    def stop_trace(self, call: Call) -> Reply:
        return Reply(message=str(self._profiler.stop()))

    def discard_trace(self, call: Call) -> Reply:
        self._profiler.discard()
        return Reply()

    # The control lane

    def hold(self, call: Call) -> Reply:
        return Reply(last_started=self.rank.control.hold())

    def abandon(self, call: Call) -> Reply:
        if call.abandon.group == self.rank.group:
            self.rank.control.abandon(call.abandon.epoch, call.abandon.after)
        self.rank.control.release()
        return Reply()

    def check_weights(self, call: Call) -> Future[Reply]:
        return self._weights.check(call.check_weights)

    def stage_lora(self, call: Call) -> Reply | Future[Reply]:
        return self._lora.stage(call.stage_lora)

    def unstage_lora(self, call: Call) -> Reply:
        return self._lora.unstage(call.unstage_lora)

    def prepare_grammar(self, call: Call) -> Future[Reply]:
        reply, compiling = Future[Reply](), self.rank.backend.grammars.prepare(call.prepare_grammar)
        if compiling:
            compiling.add_done_callback(lambda _: reply.set_result(Reply()))
        else:
            reply.set_result(Reply())
        return reply

    def prepare_images(self, call: Call) -> Reply | Future[Reply]:
        rank, reply = self.rank, Future[Reply]()
        if call.prepare_images.dp_group != rank.group:
            return Reply()

        def answer(done: Future[PrepareImagesResponse]) -> None:
            if error := done.exception():
                reply.set_exception(error)
            else:
                reply.set_result(Reply(images=done.result() if rank.leads_group else None))

        rank.backend.prepare_images(call.prepare_images).add_done_callback(answer)
        return reply

    # The transfer lane

    def offer(self, call: Call) -> Reply:
        return Reply(source=self.rank.transfer.offer(call.offer))

    def fetch(self, call: Call) -> Reply | Future[Reply]:
        is_own = call.fetch.group == self.rank.group
        return self.rank.transfer.fetch(call.fetch) if is_own else Reply()

    # The recovery lane

    def halt(self, call: Call) -> Reply:
        self.rank.halt(call.halt.abort)
        done = "paused, and the device is stopped" if self.rank.device_stopped else "paused"
        return Reply(message=done, health=self.rank.health())

    def clear_transfers(self, call: Call) -> Reply:
        ended = self.rank.transfer.end_pulls("clear-transfers ended the pull")
        return Reply(message=f"ended {ended} pulls" if ended else "no KV transfer is queued")
