"""One SecAgg+ sum in Flower, by calling its stages in process. It runs in Flower's own venv.

The graph is full and the threshold is ours. Flower's messages are not serialised and its
strategy is skipped, both of which favour it.
"""

import importlib
import json
import logging
import sys
from types import SimpleNamespace

import numpy as np
from flwr.app import ConfigRecord, RecordDict
from flwr.common import bytes_to_ndarray, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.common.secure_aggregation.ndarrays_arithmetic import parameters_addition, parameters_mod
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key
from meter import Meter, vectors

client = importlib.import_module("flwr.client.mod.secure_aggregation.secaggplus_mod")
server = importlib.import_module("flwr.server.workflow.secure_aggregation.secaggplus_workflow")


def size_of(value):
    if isinstance(value, bytes):
        return len(value)
    if isinstance(value, dict | list | tuple):
        return sum(map(size_of, value.values() if isinstance(value, dict) else value))
    return 8


def measure(sites, values):
    inputs = [ndarrays_to_parameters([vector]) for vector in vectors(sites, values)]
    nodes, threshold = range(1, sites + 1), 2 * sites // 3 + 1
    workflow = server.SecAggPlusWorkflow(sites, threshold, max_weight=1, clipping_range=1.0)
    states = {node: client.SecAggPlusState(nid=node) for node in nodes}
    meter = Meter()

    def call(stage, function, node, request, *more):
        with meter.site(stage):
            answer = function(states[node], request, *more)
        meter.bytes_down += size_of(dict(request))
        meter.bytes_up += size_of(answer)
        return answer

    setup = {
        Key.SAMPLE_NUMBER: sites,
        Key.SHARE_NUMBER: sites,
        Key.THRESHOLD: threshold,
        Key.CLIPPING_RANGE: workflow.clipping_range,
        Key.TARGET_RANGE: workflow.quantization_range,
        Key.MOD_RANGE: workflow.modulus_range,
        Key.MAX_WEIGHT: workflow.max_weight,
    }
    keys = {str(n): tuple(call("keys", client._setup, n, setup).values()) for n in nodes}
    inboxes = {node: {Key.SOURCE_LIST: [], Key.CIPHERTEXT_LIST: []} for node in nodes}
    for node in nodes:
        shared = call("shares", client._share_keys, node, keys)
        for peer, box in zip(
            shared[Key.DESTINATION_LIST], shared[Key.CIPHERTEXT_LIST], strict=True
        ):
            inboxes[peer][Key.SOURCE_LIST].append(node)
            inboxes[peer][Key.CIPHERTEXT_LIST].append(box)
    total = None
    for node, own in zip(nodes, inputs, strict=True):
        answer = call("upload", client._collect_masked_vectors, node, inboxes[node], 1, own)
        meter.upload = size_of(answer)
        arrays = [bytes_to_ndarray(part) for part in answer[Key.MASKED_PARAMETERS]]
        total = arrays if total is None else parameters_addition(total, arrays)

    def send_and_receive(messages, timeout):
        replies = []
        for message in messages:
            node, request = message.dst_node_id, message.content.config_records[RECORD_KEY_CONFIGS]
            answer = ConfigRecord(call("open", client._unmask, node, request))
            replies.append(
                SimpleNamespace(
                    content=RecordDict({RECORD_KEY_CONFIGS: answer}),
                    metadata=SimpleNamespace(src_node_id=node),
                    has_error=lambda: False,
                )
            )
        return replies

    server.Message = SimpleNamespace  # a real one needs a running Flower server
    result = SimpleNamespace(parameters=None)
    state = server.WorkflowState(
        sampled_node_ids=set(nodes),
        active_node_ids=set(nodes),
        threshold=threshold,
        clipping_range=workflow.clipping_range,
        quantization_range=workflow.quantization_range,
        mod_range=workflow.modulus_range,
        nid_to_neighbours={node: set(nodes) for node in nodes},
        aggregate_ndarrays=parameters_mod(total, workflow.modulus_range),
        legacy_results=[(None, result)],
    )
    records = {server.MAIN_CONFIGS_RECORD: {server.WorkflowKey.CURRENT_ROUND: 1}}
    context = SimpleNamespace(
        state=SimpleNamespace(config_records=records),
        strategy=SimpleNamespace(aggregate_fit=lambda *_: (None, {})),
    )
    workflow.unmask_stage(SimpleNamespace(send_and_receive=send_and_receive), context, state)
    measured = meter.result(sites, values)
    mean = sum(parameters_to_ndarrays(own)[0] for own in inputs) / sites
    np.testing.assert_allclose(parameters_to_ndarrays(result.parameters)[0], mean, atol=1e-4)
    return measured


if __name__ == "__main__":
    logging.getLogger("flwr").setLevel(logging.ERROR)
    print(json.dumps(measure(int(sys.argv[1]), int(sys.argv[2]))))
