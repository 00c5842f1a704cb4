import pytest

from tests.executor.config.mindie.support import GONE, MASTER, load, refusal, sources_of


def test_it_overrides_the_devices_and_names_the_master(files):
    environ = {"RANK_TABLE_FILE": files.table(), "MIES_CONTAINER_IP": "127.0.0.2"}
    settings = load(files.cluster(worldSize=3), environ)
    assert (settings.nodes, settings.node_rank, settings.device_ids) == (2, 1, (0, 1, 6, 7))
    assert (settings.listen, settings.master) == ("127.0.0.2:2120", "127.0.0.1:2120")
    assert (settings.tp, settings.dp) == (4, 1)
    assert load(files.cluster(dp=2), environ).tp == 2


@pytest.mark.parametrize(
    ("environ", "node"),
    [
        (MASTER, 0),
        ({"HOST_IP": "127.0.1.2"}, 1),
        ({"HOST_IP": "127.0.0.2"}, 1),
        ({"MIES_CONTAINER_IP": " 127.0.1.2\r"}, 1),
        (MASTER | {"HOST_IP": "127.0.1.2"}, 0),
        ({"MIES_CONTAINER_IP": "127.0.9.9", "HOST_IP": "127.0.1.2"}, 1),
        (MASTER | {"STEPRING_NODE_RANK": "1"}, 1),
    ],
)
def test_a_node_finds_itself(files, environ, node):
    assert load(files.cluster(), environ, rank_table=files.table()).node_rank == node


def test_a_node_that_cannot_find_itself_does_not_serve(files):
    def one_host(servers):
        servers[0]["server_id"] = servers[1]["server_id"]

    file = files.cluster()
    assert "neither MIES_CONTAINER_IP nor HOST_IP" in refusal(file, rank_table=files.table())
    problem = refusal(file, {"HOST_IP": "127.0.1.1"}, rank_table=files.table(one_host))
    assert "HOST_IP is 127.0.1.1. Set MIES_CONTAINER_IP to one of 127.0.0.1, 127.0.0.2" in problem
    assert "node_rank: 2 must be below" in refusal(file, rank_table=files.table(), node_rank="2")


def test_server_id_stands_in_for_container_ip_and_may_be_ipv6(files):
    def bare(servers):
        del servers[0]["container_ip"]
        servers[1]["container_ip"] = "::1"

    settings = load(files.cluster(), rank_table=files.table(bare), node_rank="1")
    assert (settings.listen, settings.master) == ("127.0.1.2:2120", "[::1]:2120")


def test_one_server_is_one_node(files):
    table = files.table(lambda servers: servers.pop(0), server_count="1")
    settings = load(files.config(), {"RANK_TABLE_FILE": table})
    assert (settings.nodes, settings.tp, settings.device_ids, settings.tls) == (1, 2, (0, 1), None)


def test_it_works_with_steprings_own_settings(files):
    table = files.table()
    toml = f"model = 'm'\nrank_table = '{table}'\nnodes = 5\nlisten = '127.0.0.2:99'\ndp = 2"
    settings = load(files.write("a.toml", toml.encode()), {"HOST_IP": "127.0.1.2"})
    assert (settings.nodes, settings.tp, settings.ep) == (2, 2, None)
    assert (settings.listen, settings.master) == ("127.0.0.2:99", "127.0.0.1:99")
    assert load(None, MASTER, model="m", rank_table=table).listen == "127.0.0.1:7650"


def test_a_forgotten_variable_is_pointed_out_and_can_be_turned_off(files):
    file, environ = files.config(), MASTER | {"RANK_TABLE_FILE": files.table()}
    notes = "\n".join(sources_of(file, environ).notes)
    assert "RANK_TABLE_FILE names the rank table" in notes
    assert f"multiNodesInferEnabled in {file} is not true, but the rank table beats it" in notes
    assert load(file, environ, rank_table="").device_ids == (4, 5, 6, 7)
    assert "named by RANK_TABLE_FILE" in refusal(file, {"RANK_TABLE_FILE": "/no/such/table"})


def test_a_master_that_listens_elsewhere_is_told(files):
    def notes(listen):
        flags = {"rank_table": files.table(), "listen": listen}
        return "\n".join(sources_of(files.cluster(), MASTER, **flags).notes)

    assert "its slaves look for it at 127.0.0.1:2120" in notes("127.0.0.1:9")
    assert "slaves look" not in notes("0.0.0.0:2120")


def test_sizes_and_flags_must_agree_with_it(files):
    table = files.table()
    problem = refusal(files.cluster(tp=2), MASTER, rank_table=table)
    assert f"must equal the 4 devices of {table}, as it would with dp 2" in problem
    problem = refusal(files.cluster(), MASTER, rank_table=table, nodes="3")
    assert f"--nodes is 3, but server_count in {table} is 2" in problem


def device(server, index, **changes):
    return lambda servers: servers[server]["device"][index].update(changes)


def interleave(servers):
    servers[0]["device"][1]["rank_id"], servers[1]["device"][1]["rank_id"] = "1", "2"


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"server_count": "3"}, "server_count in {} is 3, but server_list has 2"),
        ({"server_count": GONE}, "{} needs a value for server_count"),
        ({"server_list": []}, "{} needs a value for server_list"),
        ({"status": "initializing"}, "status in {} is 'initializing'"),
        ({"hosts": ["127.0.0.2"]}, "in {} are both at 127.0.0.2"),
        ({"edit": device(0, 0, rank_id="2")}, "rank_id in {} must have each of 0 to 3 once"),
        ({"edit": device(1, 0, rank_id="4")}, "and lacks 0"),
        ({"edit": interleave}, "rank_id in {} must be consecutive on each server"),
        ({"edit": device(0, 0, device_id="6")}, "server_list[0] in {} has a device_id twice"),
        ({"edit": device(1, 1, rank_id="x")}, "server_list[1].device[1].rank_id in {}: "),
        ({"edit": device(1, 0, device_id="")}, "value for server_list[1].device[0].device_id"),
        ({"edit": lambda servers: servers[0]["device"].pop()}, "has 2 and server_list[0] has 1"),
    ],
)
def test_a_problem_names_the_key_and_the_file(files, changes, text):
    table = files.table(**changes)
    (problem,) = refusal(files.cluster(), MASTER, rank_table=table).splitlines()
    assert text.replace("{}", table) in problem
