"""Search what was stored for a secret."""

import pyarrow.parquet as pq


def files_holding(folder, *secrets):
    """Parquet is decoded first, since its bytes are compressed."""
    found = []
    for path in (path for path in folder.rglob("*") if path.is_file()):
        stored = path.read_bytes()
        if path.suffix == ".parquet":
            stored += repr(pq.ParquetFile(path).read().to_pylist()).encode()
        found += [path] * any(secret.encode() in stored for secret in secrets)
    return found
