"""The models of suite.json. Each function returns a model, its inputs and, if any, its dynamic shapes."""

import importlib
import itertools

import torch
import transformers

from shark.examples.shark_inference import minilm as example

TEXT = " ".join(example.SENTENCES * 40)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def text_inputs(name, tokens, batch=1):
    encoded = transformers.AutoTokenizer.from_pretrained(name)
    return dict(encoded([TEXT] * batch, truncation=True, max_length=tokens, return_tensors="pt"))


def minilm(frontend, tokens, batch=1):
    folder = example.find_model(example.DEFAULT_MODEL)
    model = importlib.import_module(f"shark.examples.shark_inference.minilm_{frontend}").load(folder)
    return model, {name: ids.repeat(batch, 0) for name, ids in example.tokenize(folder, TEXT, tokens).items()}


def dynamic_minilm(tokens):
    model, inputs = minilm("torch", tokens)
    return model, inputs, {name: {0: "batch", 1: "seq"} for name in inputs}


def encoder(name="google-bert/bert-base-uncased", tokens=128):
    return transformers.AutoModel.from_pretrained(name).eval(), text_inputs(name, tokens)


def classifier(name, size=224, batch=1):
    return transformers.AutoModelForImageClassification.from_pretrained(name).eval(), (noise(batch, 3, size, size),)


def backbone(name, shape):
    return transformers.AutoModel.from_pretrained(name).eval(), (noise(*map(int, shape.split("x"))),)


def whisper_encoder():
    return transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder.eval(), (noise(1, 80, 3000),)


class NextToken(torch.nn.Module):
    """A language model with its cache as plain tensors, which every engine can take and return."""

    def __init__(self, name):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name).float().eval()

    def forward(self, input_ids, *past):
        cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
        result = self.model(input_ids, past_key_values=cache)
        return result.logits, *(part for layer in result.past_key_values.layers for part in (layer.keys, layer.values))


def language_model(name="distilbert/distilgpt2", tokens=128, cached=0):
    model, ids = NextToken(name).eval(), text_inputs(name, cached + tokens)["input_ids"]
    with torch.no_grad():
        past = model(ids[:, :cached])[1:] if cached else ()
    return model, (ids[:, cached:], *(part.contiguous() for part in past))


def keras_application(name="MobileNetV2"):
    """With seeded weights. One step sets the batch norms' statistics, without which the signal would die out."""
    import keras

    keras.utils.set_random_seed(0)
    net = getattr(keras.applications, name)(weights=None, classifier_activation=None)
    images = noise(4, *net.input_shape[1:]).numpy()
    for layer in net.layers:
        layer.momentum = 0.0
    net(images, training=True)
    return net, (images[:1],)


def recurrent(kind="LSTM", width=256, steps=64, batch=1):
    torch.manual_seed(0)
    return getattr(torch.nn, kind)(width, width, 2, batch_first=True).eval(), (noise(batch, steps, width),)


def keras_lstm(width=256, steps=64):
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.layers.LSTM(width, return_sequences=True) for _ in range(2)]
    return keras.Sequential([keras.Input((steps, width)), *layers]), (noise(1, steps, width).numpy(),)


class UNet(torch.nn.Module):
    def __init__(self, widths=(3, 32, 64, 128)):
        super().__init__()
        nn, pairs = torch.nn, list(itertools.pairwise(widths))

        def block(inputs, outputs):
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU())

        self.down = nn.ModuleList(block(*pair) for pair in pairs)
        self.up = nn.ModuleList(nn.ConvTranspose2d(wide, narrow, 4, 2, 1) for narrow, wide in pairs[:0:-1])
        self.merge = nn.ModuleList(block(2 * narrow, narrow) for narrow, _ in pairs[:0:-1])
        self.last = nn.Conv2d(widths[1], 2, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(x := block(torch.max_pool2d(x, 2) if skips else x))
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = merge(torch.cat([up(x), skip], 1))
        return self.last(x)


def unet(size=160):
    torch.manual_seed(0)
    return UNet().eval(), (noise(1, 3, size, size),)


def mlp(batch=7):
    torch.manual_seed(0)
    nn = torch.nn
    layers = [nn.Linear(197, 1001), nn.ReLU(), nn.Linear(1001, 333), nn.Tanh(), nn.Linear(333, 10)]
    return nn.Sequential(*layers).eval(), (noise(batch, 197),)
