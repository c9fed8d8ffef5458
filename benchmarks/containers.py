"""Read speed of each container format: `python -m benchmarks.containers`.

The columns are CPU seconds to index a data set, and then to read all of it in shuffled order.
"""

import io
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.scenes import generate_scene
from benchmarks.timing import time_call
from ganaudit.data.dataset import Dataset
from ganaudit.data.indexing import index_dataset
from ganaudit.data.readers import open_source
from ganaudit.data.source import ScalingOptions
from ganaudit.runtime.progress import ProgressReporter
from tests.data.containers import write_container

DATASETS = [(20_000, 32, "png"), (3_000, 256, "jpeg")]  # image count, side, format


def encode_images(image_count: int, side: int, image_format: str) -> Iterator[bytes]:
    for index in range(image_count):
        file = io.BytesIO()
        Image.fromarray(generate_scene(0, index, side)[1]).save(
            file, image_format, quality=100, subsampling=0
        )
        yield file.getvalue()


def write_containers(directory: Path, contents: list[bytes], image_format: str) -> Iterator[Path]:
    files = {
        f"{index % 10}/{index:06}.{image_format}": content for index, content in enumerate(contents)
    }
    yield write_container(directory / "directory", files)
    yield write_container(directory / "a.zip", files, compresslevel=1)
    yield write_container(directory / "a.tar", files)
    yield write_container(directory / "a.tar.gz", files, compresslevel=1)
    table = pa.table({"image": [{"bytes": files[name], "path": name} for name in files]})
    for row_group_size in (100, len(files)):
        path = directory / f"groups-of-{row_group_size}.parquet"
        pq.write_table(table, path, row_group_size=row_group_size)
        yield path


def index_container(path: Path) -> Dataset:
    return index_dataset(open_source(path), ScalingOptions(), ProgressReporter())


def read_all_shards(dataset: Dataset) -> None:
    for shard in dataset.iter_shards():
        shard.load_images(None)


def main() -> None:
    for image_count, side, image_format in DATASETS:
        contents = list(encode_images(image_count, side, image_format))
        megabytes = sum(map(len, contents)) / 1e6
        print(f"{image_count:,} {image_format} files of {side} px, {megabytes:.0f} MB")
        with tempfile.TemporaryDirectory() as directory:
            os.environ["GANAUDIT_CACHE"] = directory
            for path in write_containers(Path(directory), contents, image_format):
                index_seconds, dataset = time_call(index_container, path, clock=time.process_time)
                read_seconds, _ = time_call(read_all_shards, dataset, clock=time.process_time)
                print(f"{path.name:26}{index_seconds:6.1f}{read_seconds:6.1f}")


if __name__ == "__main__":
    main()
