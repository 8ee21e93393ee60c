import json

import pytest


@pytest.fixture(scope="session")
def decoder(tmp_path_factory):
    """`decoder(model_type, **fields)` is a folder from write_decoder. It is shared: do not change it."""
    from testing.decoders import write_decoder

    folders = {}

    def get(model_type, **fields):
        key = json.dumps([model_type, fields], sort_keys=True)
        if key not in folders:
            folders[key] = write_decoder(tmp_path_factory.mktemp(model_type), model_type, **fields)
        return folders[key]

    return get
