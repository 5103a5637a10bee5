"""What every form of Edge must answer when it is started with no models of the user's."""

from pathlib import Path

import numpy as np
import tritonclient.grpc as triton

from tests.support.server import Server, outputs_of

CHECKOUT = Path(__file__).resolve().parent.parent


def check_examples(server: Server) -> None:
    x = np.array([1, 2, 5], np.float32)
    assert outputs_of(server.infer("half_plus_two", x=x))["y"].tolist() == [2.5, 3, 4.5]
    flowers = np.array([[5.1, 3.5, 1.4, 0.2], [6.7, 3.0, 5.2, 2.3]], np.float32)
    assert outputs_of(server.infer("iris", X=flowers))["output_label"].tolist() == ["setosa", "virginica"]
    assert server.client.post("/predictions/iris_pipeline", json=[["51 35 14 2"]]).json() == [["setosa"]]

    with triton.InferenceServerClient(server.grpc_address) as client:
        inputs = [triton.InferInput("x", [3], "FP32").set_data_from_numpy(x)]
        assert client.infer("half_plus_two", inputs).as_numpy("y").tolist() == [2.5, 3, 4.5]

    static = [f"/static/{path.name}" for path in (CHECKOUT / "edge/api/static").glob("*.*")]
    for path in ("/v2/models/iris/config", "/metrics", "/ping", "/", "/docs", *static):
        assert server.client.get(path).status_code == 200, path
