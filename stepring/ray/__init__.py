"""Ray Serve applications that run stepring daemons. It needs the `ray` extra."""

try:
    from stepring.ray.builders import build_openai_app, build_pd_openai_app
    from stepring.ray.config import LLMConfig
    from stepring.ray.deployments import Ingress, PDProxy
except ModuleNotFoundError as error:
    error.add_note("Install stepring with its `ray` extra.")
    raise

__all__ = ["Ingress", "LLMConfig", "PDProxy", "build_openai_app", "build_pd_openai_app"]
