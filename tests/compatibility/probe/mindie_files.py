"""Files that between them have each MindIE key that stepring reads. Add cases; change none."""

import json

RANK_TABLE = {
    "status": "completed",
    "server_count": "2",
    "server_list": [
        {
            "server_id": f"127.0.1.{node + 1}",
            "container_ip": f"127.0.0.{node + 1}",
            "device": [{"device_id": f"{4 + i}", "rank_id": f"{2 * node + i}"} for i in (0, 1)],
        }
        for node in (0, 1)
    ],
}
MODELS = {"startLayerNum": 2, "endLayerNum": 3, "qwen3": {"early_stopping_text": "Enough."}}
SIZES = {"tp": 2, "dp": 2, "cp": 1, "sp": 1, "pp": 1, "moe_ep": 2, "moe_tp": 2}
TIMEOUTS = {"kv_trans_timeout": 7, "kv_link_timeout": 9}
NETWORK = {
    "multiNodesInferPort": 2120,
    "interNodeTLSEnabled": True,
    "interNodeTlsCert": "node.pem",
    "interNodeTlsPk": "node.key",
    "interNodeTlsCaPath": "authority",
    "interNodeTlsCaFiles": ["ca.pem"],
}
CLOUD = "layerwiseDisaggregatedSlaveIpAddress"
SEVERAL_IN_CLOUD = "layerwiseDisaggregatedMultiNodesInferEnabled"


def config_json(server=(), backend=(), model=(), deploy=()):
    model = {"modelWeightPath": "/no/such/model", **dict(model)}
    backend = {"ModelDeployConfig": {"ModelConfig": [model], **dict(deploy)}, **dict(backend)}
    return {"ServerConfig": dict(server), "BackendConfig": backend}


def flat_map(**values):
    required = {
        "model_id": "/no/such/model",
        "globalWorldSize": 0,
        "globalRankIds": "",
        "world_size": 2,
        "npu_device_ids": "2,3",
        "model_instance_type": "Standard",
        "deploy_type": "INTER_PROCESS",
        "executor_type": "LLM_EXECUTOR_PYTHON",
        "asyncBatchscheduler": "false",
    }
    return {
        key: ",".join(value) if isinstance(value, list) else str(value)
        for key, value in (required | values).items()
    }


def layerwise(role):
    return {"layerwiseDisaggregated": True, "layerwiseDisaggregatedRoleType": role}


# Each is a file for --config, and the variables beside it.
CASES = {
    "one node": (
        config_json(
            server={"inferMode": "dmi", "distDPServerEnabled": False},
            backend={
                "modelInstanceNumber": 1,
                "npuDeviceIds": [[4, 5, 6, 7]],
                "ScheduleConfig": {
                    "cacheBlockSize": 32,
                    "maxPrefillTokens": 512,
                    "maxBatchSize": 24,
                },
            },
            model={"modelName": "chat", "modelInstanceType": "Standard", "worldSize": 4}
            | {"npuMemSize": 8, "cpuMemSize": 2, "models": MODELS, **SIZES, **TIMEOUTS},
            deploy={"maxSeqLen": 256},
        ),
        {},
    ),
    "slave": (
        config_json(backend={"multiNodesInferEnabled": True, **NETWORK}),
        {"RANK_TABLE_FILE": "ranks.json", "MIES_CONTAINER_IP": "127.0.0.2"}
        | {"MIES_INSTALL_PATH": "/mindie", "NPU_MEMORY_FRACTION": "0.7"},
    ),
    "edge": (
        config_json(
            server={**layerwise("master"), CLOUD: ["127.0.0.2"]},
            model={"worldSize": 1, "models": MODELS},
        ),
        {},
    ),
    "cloud": (
        config_json(server=layerwise("slave"), backend={SEVERAL_IN_CLOUD: True}),
        {"RANK_TABLE_FILE": "ranks.json", "HOST_IP": "127.0.1.2"},
    ),
    "flat decode slave": (
        flat_map(
            model_name="chat",
            max_seq_len=256,
            max_prefill_tokens=512,
            max_batch_size=24,
            block_size=64,
            npu_mem=8,
            cpu_mem=1,
            is_dmi_infer=1,
            role="decoder",
            distributed_enable=0,
            globalWorldSize=4,
            globalRankIds="2,3",
            multiNodesInferEnabled=1,
            isMaster=0,
            masterIP="127.0.0.1",
            localIP="127.0.0.2",
            slaveIPs="127.0.0.2",
            **SIZES | TIMEOUTS | NETWORK,
        ),
        {},
    ),
    "flat cloud": (
        flat_map(
            globalWorldSize=4,
            globalRankIds="0,1",
            models=json.dumps(MODELS),
            **{SEVERAL_IN_CLOUD: 1, "layerwiseDisaggregatedMultiNodesMaster": 1},
            **{CLOUD: "127.0.0.1,127.0.0.2", "multiNodesInferPort": 2120},
            **layerwise("slave"),
        ),
        {},
    ),
}
