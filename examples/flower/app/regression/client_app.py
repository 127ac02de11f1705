"""An ordinary ClientApp, but for the two marked lines."""

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

from regression import task
from secure_fed.flower import SecureClientApp  # in place of ClientApp

app = SecureClientApp()  # changed


@app.train()
def train(message, context):
    x, y = task.rows_of(context.node_config["partition-id"])
    model = task.train(message.content["arrays"].to_numpy_ndarrays(), x, y)
    metrics = MetricRecord({"num-examples": len(x), "loss": task.loss(model, x, y)})
    return Message(RecordDict({"arrays": ArrayRecord(model), "metrics": metrics}), reply_to=message)
