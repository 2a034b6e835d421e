import pytest

from tests.serving.exporting import export


@pytest.fixture(scope="session")
def exported(saved_model, tmp_path_factory):
    """At this `tau`, about half of the tiny model's tokens trigger."""
    folder = tmp_path_factory.mktemp("export")
    export(saved_model, folder, "--gguf", model_args="heads=1:2+0:3+2:1,selector=ranked,tau=3.3")
    return folder
