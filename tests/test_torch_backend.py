import torch
from support import as_torch, assert_close, bert_inputs, cpu_entry, normal, tiny_bert

from shark import torch_backend


def test_torch_compile_follows_new_shapes_and_new_weights(write_config, monkeypatch):
    built = []

    class Recording(torch_backend._Runner):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            built.append(self)

    monkeypatch.setattr(torch_backend, "_Runner", Recording)
    model = torch.nn.Sequential(torch.nn.Linear(32, 48), torch.nn.GELU())
    config = write_config(cpu_entry([4, 16, 8], match={"k": 32}))
    compiled = torch.compile(model, backend="shark", options={"model_config_path": config})
    with torch.no_grad():
        for rows in (5, 5, 9, 9):
            x = torch.as_tensor(normal(rows, 32))
            assert_close(compiled(x), model(x))
        assert len(built) == 2 and all(runner.dispatches[0].source == "config" for runner in built)
        for changed in (model[0].weight, model[0].weight.data[5, 7], model[0].bias.data):
            changed.mul_(2)
            assert_close(compiled(x), model(x))


def test_a_hugging_face_model():
    model, inputs = tiny_bert(1), as_torch(bert_inputs())
    with torch.no_grad():
        assert_close(torch.compile(model, backend="shark", options={"freezing": True})(**inputs), model(**inputs))
