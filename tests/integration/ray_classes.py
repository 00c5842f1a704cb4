"""A user's own proxy and ingress, for the replicas to import."""

from dataclasses import replace

from stepring.ray import Ingress, PDProxy


class PrefixingProxy(PDProxy):
    async def __init__(self, prefill_server, decode_server, prefix):
        await super().__init__(prefill_server, decode_server)
        self._prefix = prefix

    @classmethod
    def get_deployment_options(cls, prefill_config, decode_config):
        return {"max_ongoing_requests": 77, "ray_actor_options": {"num_cpus": 0, "memory": 1000}}

    def route(self, job):
        return super().route(replace(job, prompt=self._prefix + job.prompt))


class GreetingIngress(Ingress):
    def __init__(self, llm_deployments, greeting, **options):
        super().__init__(llm_deployments, **options)
        self.api.get("/greeting")(lambda: greeting)
