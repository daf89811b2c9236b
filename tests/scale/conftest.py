from tests.command.conftest import colour_folder, encoder, loaded_models, make_images  # noqa: F401
