from stepring.v1 import executor_pb2 as pb
from workers.constraints.build import constraints_of
from workers.grammars.cache import Grammars
from workers.sequence import Sequence


def constrained(spec, token_ids, prompt_length, asked, id=0):
    constraints = constraints_of(asked, spec, token_ids, prompt_length, Grammars(spec))
    return Sequence(
        id, list(token_ids), prompt_length, 0, [], asked, 1 << 20, constraints=constraints
    )


def words(*each):
    return [pb.TokenIds(token_ids=word) for word in each]
