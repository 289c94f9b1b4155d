"""The HTTP API and the page, on a real server at 127.0.0.1."""

import http.client
import io
import json
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import pandas as pd
import pytest
from helpers import read_scores
from PIL import Image
from tiny_backbones import register_tiny_backbones

import tfmel
from tfmel.datasets.synthetic import generate_dataset

pytest.importorskip("fastapi")

from tfmel.serving.app import create_app
from tfmel.serving.server import HOST, create_server, open_socket
from tfmel.serving.uploads import MAX_BODY_BYTES, MAX_FILE_COUNT

MARKUP_NAME = "=1+<img src=x onerror=document.title='hit'> é"
MULTIPART = {"Content-Type": "multipart/form-data; boundary=BOUNDARY"}


@contextmanager
def start_server(run):
    with open_socket(0) as listener:
        server = create_server(create_app(tfmel.load(run)))
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def port(reference):
    with start_server(reference) as port:
        yield port


@pytest.fixture(scope="module")
def paths(source):
    return sorted((source / "jpeg/test").iterdir())


def encode_png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG", compress_level=0)
    return buffer.getvalue()


def encode_multipart(files, fields=()):
    parts = [(f'name="files"; filename="{name}"', content) for name, content in files]
    parts += [(f'name="{name}"', str(value).encode()) for name, value in fields]
    lines = [f"--BOUNDARY\r\nContent-Disposition: form-data; {names}\r\n\r\n".encode() + body for names, body in parts]
    return b"\r\n".join([*lines, b"--BOUNDARY--\r\n"])


def send_request(port, path, body=None, headers=MULTIPART):
    with closing(http.client.HTTPConnection(HOST, port, timeout=60)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        return response.status, json.load(response)


def post_files(port, paths, query="", fields=()):
    body = encode_multipart([(path.name, path.read_bytes()) for path in paths], fields)
    return send_request(port, f"/predict{query}", body)


def test_predict_returns_the_rows_of_the_command(port, reference, paths):
    status, rows = post_files(port, paths, "?sensitivity=0.8")
    table, expected = pd.DataFrame(rows), tfmel.predict(reference, paths, sensitivity=0.8, details=True)
    assert status == 200 and set(table.flagged.dropna()) == {0, 1}
    pd.testing.assert_frame_equal(table[list(expected)].astype(expected.dtypes), expected, atol=1e-6)
    np.testing.assert_allclose(table.probability, tfmel.predict(reference, paths, calibrate=True).target, atol=1e-6)
    assert list(table.call == "melanoma") == list(table.flagged == 1)


def test_fifty_concurrent_requests_get_their_own_results(port, reference, paths):
    barrier, expected = threading.Barrier(50), read_scores(reference / "submission.csv")

    def post_image(index):
        barrier.wait()
        return post_files(port, [paths[index % len(paths)]], f"?overlay={index % 2}")

    with ThreadPoolExecutor(50) as executor:
        for index, (status, (row,)) in enumerate(executor.map(post_image, range(50))):
            assert (status, row["image_name"], bool(row["overlay"])) == (200, paths[index % len(paths)].stem, index % 2)
            assert row["target"] == pytest.approx(expected[row["image_name"]], abs=1e-5)


def test_large_upload_stays_in_memory_and_gets_no_call(port, monkeypatch):
    monkeypatch.setattr(tempfile.SpooledTemporaryFile, "rollover", None)
    noise = encode_png(np.random.default_rng(0).integers(0, 256, (900, 900, 3), "uint8"))
    status, (row,) = send_request(port, "/predict?threshold=0", encode_multipart([("noise.png", noise)]))
    assert len(noise) > 2**21 and (status, row["is_ood"], row["flagged"], row["call"]) == (200, True, None, None)


def test_invalid_requests_get_a_clear_error(port, paths, monkeypatch):
    image = ("a.jpg", paths[0].read_bytes())
    body = encode_multipart([image])
    Image.new("1", (9000, 9000)).save(large_image := io.BytesIO(), "PNG")
    cases = [
        ("", encode_multipart([image, ("cut.jpg", image[1][:700])]), {}, 422, "Cannot read cut.jpg"),
        ("", encode_multipart([("empty.jpg", b"")]), {}, 422, "not a JPEG"),
        ("", encode_multipart([("large.png", large_image.getvalue())]), {}, 422, "80 million pixels"),
        ("", encode_multipart([], [("files", "text")]), {}, 422, "field `files`"),
        ("", encode_multipart([image], [("age", 50)]), {}, 422, "takes no metadata"),
        ("", encode_multipart([("a", b"")] * (MAX_FILE_COUNT + 1)), {}, 400, "Too many files"),
        ("", b"text", {}, 400, "Invalid multipart"),
        ("", b"{}", {"Content-Type": "application/json"}, 415, "multipart/form-data"),
        ("", b"", {"Content-Length": str(MAX_BODY_BYTES + 1)}, 413, "100 MB"),
        ("?sensitivity=95", body, {}, 422, "at most 1"),
        ("?threshold=high", body, {}, 422, "threshold: "),
        ("", body, {"Host": "site.example"}, 403, "Host"),
        ("", body, {"Origin": "http://site.example"}, 403, "Origin"),
        ("", body, {"Origin": "null"}, 403, "Origin"),
    ]
    for query, content, headers, expected_status, message in cases:
        status, error = send_request(port, f"/predict{query}", content, MULTIPART | headers)
        assert status == expected_status and message in error["detail"], error
    monkeypatch.setattr("tfmel.serving.uploads.MAX_BODY_BYTES", 100)
    assert send_request(port, "/predict", iter([body]))[0] == 413  # chunked, so with no declared length
    with pytest.raises(tfmel.UserError, match=f"Cannot listen on port {port}"):
        tfmel.serve("unread", port=port)


def test_openapi_describes_the_upload_and_the_rows(port, paths):
    status, description = send_request(port, "/openapi.json")
    schema = description["paths"]["/predict"]["post"]["requestBody"]["content"]["multipart/form-data"]["schema"]
    assert status == 200 and schema["required"] == ["files"] and send_request(port, "/docs")[0] == 404
    assert set(description["components"]["schemas"]["PredictionRow"]["properties"]) == set(
        post_files(port, paths[:1])[1][0]
    )


def test_metadata_fields_apply_to_each_file(all_techniques_run, source):
    table = pd.read_csv(source / "test.csv").rename(
        columns={"age_approx": "age", "anatom_site_general_challenge": "site"}
    )
    paths = [source / f"jpeg/test/{name}.jpg" for name in table.image_name]
    fields = [(name, value) for name in ("sex", "age", "site") for value in table[name]]
    expected = read_scores(all_techniques_run / "submission.csv")[table.image_name]
    with start_server(all_techniques_run) as port:
        np.testing.assert_allclose(
            [row["target"] for row in post_files(port, paths, "", fields)[1]], expected, atol=1e-5
        )
        assert "'old' is not understood" in post_files(port, paths, "", [("age", "old")])[1]["detail"]
        assert "once for each file" in post_files(port, paths, "", [("age", 1), ("age", 2)])[1]["detail"]


@pytest.mark.parametrize("width", [360, 1200])
def test_page_scores_calls_and_downloads(browser, port, reference, paths, width):
    page, urls, errors = browser.new_page(viewport={"width": width, "height": 800}), [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(f"http://{HOST}:{port}/")
    page.wait_for_selector("#files:enabled")
    files = [(f"{MARKUP_NAME}.jpg", paths[0].read_bytes()), *((path.name, path.read_bytes()) for path in paths[1:8])]
    page.set_input_files("#files", [{"name": name, "mimeType": "image/jpeg", "buffer": data} for name, data in files])
    dropped = [("black.png", list(encode_png(np.zeros((8, 8, 3), "uint8")))), ("broken.jpg", list(b"text"))]
    page.evaluate(
        """files => {
          const dataTransfer = new DataTransfer();
          for (const [name, bytes] of files) dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
          document.getElementById("drop").dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
        }""",
        dropped,
    )
    page.wait_for_selector("#download:enabled")

    calls = []
    for sensitivity in (1, 0.5):
        page.fill("#sensitivity", str(round(100 * sensitivity) - 50))
        expected = tfmel.predict(reference, paths[:8], sensitivity=sensitivity, calibrate=True)
        calls.append([text.startswith("Positive") for text in page.locator(".call").all_inner_texts()[2:]])
        assert calls[-1] == list(expected.flagged.fillna(0) == 1)
    assert calls[0] != calls[1]
    black, broken, first = (page.locator(".card").nth(index).inner_text() for index in range(3))
    assert "Out of distribution" in black and not any(word in black for word in ("Positive", "Negative", "%"))
    assert "not a JPEG" in broken and MARKUP_NAME in first and "Calibrated probability of melanoma" in first
    assert page.locator(".card img").nth(2).evaluate("image => image.naturalWidth / image.naturalHeight") == 2
    assert page.evaluate("document.documentElement.scrollWidth") <= width and page.title() != "hit"
    assert page.inner_text("body").count("not a medical device") == 1

    with page.expect_download() as download:
        page.click("#download")
    table = pd.read_csv(download.value.path())
    assert table.image_name[0] == f"'{MARKUP_NAME}" and table.call[8:].isna().all() and "not a JPEG" in table.error[9]
    np.testing.assert_allclose(table.probability[:8], expected.target, atol=1e-6)
    assert list(table.call[:8] == "melanoma") == calls[1]
    assert not errors and all(url.startswith((f"http://{HOST}:{port}/", "data:", "blob:")) for url in urls)


def test_multiclass_plugin_run_with_own_columns_is_served_and_exported(browser, tmp_path):
    source = generate_dataset(tmp_path / "set", 150, 6, size=32, classes=("nevus", "bcc", "scc"), clinical_columns=True)
    records, run = tfmel.pack(source, tmp_path / "records", size=32, folds=2, task="multiclass"), tmp_path / "run"
    settings = {"model": register_tiny_backbones()[-1], "metadata_columns": "clinic,diameter_mm", "augment": "none"}
    tfmel.train(records, run, config="demo", fold=0, set=settings, epochs=1, tta=2, tta_views="dihedral")
    table, expected = pd.read_csv(source / "test.csv"), pd.read_csv(run / "submission.csv")
    paths, columns = [source / f"jpeg/test/{name}.jpg" for name in expected.image_name], list(expected)[2:]
    tfmel.export(run, format="onnx")
    exported = tfmel.predict(run / "export", [*paths, table], details=True)
    np.testing.assert_allclose(exported[columns], expected[columns], atol=1e-5)
    with pytest.raises(tfmel.UserError, match="takes the metadata 'diameter_mm'"):
        tfmel.load(run / "export").predict(paths, {"clinic": "North"})

    index = exported.is_ood.idxmin()
    row = table.set_index("image_name").loc[expected.image_name[index]]
    with start_server(run) as port:
        (page := browser.new_page()).goto(f"http://{HOST}:{port}/")
        page.select_option("select[name=clinic]", row.clinic)
        page.fill("input[name=diameter_mm]", str(row.diameter_mm))
        page.set_input_files("#files", paths[index])
        page.wait_for_selector("#download:enabled")
    assert page.inner_text(".call") == expected.target[index] and page.locator("dt").count() == 3
    assert "melanoma" not in page.inner_text("body") + (run / "export/model_card.md").read_text()
    with page.expect_download() as download:
        page.click("#download")
    np.testing.assert_allclose(pd.read_csv(download.value.path())[columns], expected[columns].loc[[index]], atol=1e-5)
