"""Models of many kinds, as their libraries ship them.

The tests use small forms with random weights. To download and check the real ones:

    python tests/models/zoo.py [NAME ...]
"""

import os
import sys
import tempfile
import time

import numpy as np
import torch
import transformers

import shark

MODELS = {}


def model(build):
    """`build(real)` returns a model and its inputs."""
    MODELS[build.__name__] = build
    return build


def pretrained(real, name, model_class, **small):
    torch.manual_seed(0)
    return (model_class.from_pretrained(name) if real else model_class(model_class.config_class(**small))).eval()


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def tokens(batch, length, padding=0):
    """The second row is padded: on the right, or on the left if `padding` is negative."""
    ids = torch.randint(3, 90, (batch, length), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[1:, slice(0, -padding) if padding < 0 else slice(length - padding, length)] = 0
    return {"input_ids": ids, "attention_mask": mask}


ENCODER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
SEQ2SEQ = {
    "d_model": 32,
    **{
        f"{side}_{key}": n
        for side in ("encoder", "decoder")
        for key, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 64))
    },
}
RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}


@model
def bert_base(real):
    return pretrained(real, "google-bert/bert-base-uncased", transformers.BertModel, **ENCODER), tokens(2, 24, 5)


@model
def distilgpt2(real):
    small = {"n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": 100}
    return pretrained(real, "distilbert/distilgpt2", transformers.GPT2LMHeadModel, **small), tokens(2, 16, -5)


@model
def vit(real):
    vit = pretrained(
        real, "google/vit-base-patch16-224", transformers.ViTForImageClassification, image_size=32, **ENCODER
    )
    return vit, (noise(1, 3, vit.config.image_size, vit.config.image_size),)


@model
def whisper_encoder(real):
    encoder = pretrained(
        real, "openai/whisper-tiny", transformers.WhisperModel, max_source_positions=20, **SEQ2SEQ
    ).encoder
    return encoder, (noise(1, 80, 2 * encoder.config.max_source_positions),)


@model
def resnet50(real):
    resnet = pretrained(real, "microsoft/resnet-50", transformers.ResNetForImageClassification, **RESNET)
    return resnet, (noise(1, 3, *[224 if real else 32] * 2),)


@model
def torch_lstm(real):
    width, steps = (256, 32) if real else (16, 4)
    return torch.nn.LSTM(width, width, 2, batch_first=True, bidirectional=True).eval(), (noise(2, steps, width),)


@model
def transformer_encoder(real):
    width = 512 if real else 32
    layer = torch.nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True)
    inputs = {"src": noise(2, 10, width), "src_key_padding_mask": tokens(2, 10, 3)["attention_mask"] == 0}
    return torch.nn.TransformerEncoder(layer, 6 if real else 1).eval(), inputs


@model
def keras_mobilenet(real):
    import keras

    size = 224 if real else 32
    net = keras.applications.MobileNetV2(
        (size, size, 3), alpha=1.0 if real else 0.35, weights=None, classifier_activation=None
    )
    net = net if real else keras.Model(net.input, net.get_layer("block_2_add").output)
    image = noise(2, size, size, 3).numpy()
    # With their initial statistics, the batch norms would let the signal die out.
    for layer in net.layers:
        layer.momentum = 0.0
    net(image, training=True)
    return net, (image[:1],)


@model
def keras_lstm(real):
    import keras

    width, steps = (256, 32) if real else (16, 4)
    return keras.Sequential([keras.Input((steps, width)), keras.layers.LSTM(width)]), (noise(2, steps, width).numpy(),)


@model
def keras_attention(real):
    import keras

    x = noise(2, 128, 256).numpy() if real else noise(2, 8, 16).numpy()
    return keras.layers.MultiHeadAttention(4, x.shape[-1] // 4), {"query": x, "value": x, "use_causal_mask": True}


@model
def saved_model(real):
    import keras

    layers = [keras.layers.Embedding(100, 16), keras.layers.Conv1D(8, 3), keras.layers.GlobalMaxPooling1D()]
    saved_model.folder = tempfile.TemporaryDirectory()
    keras.Sequential([keras.Input((12,), dtype="int64"), *layers]).export(saved_model.folder.name, verbose=False)
    return saved_model.folder.name, (tokens(2, 12)["input_ids"].numpy(),)


@model
def wav2vec2(real):
    """Audio, with weight norm and group norm."""
    small = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 8}
    speech = pretrained(real, "facebook/wav2vec2-base-960h", transformers.Wav2Vec2ForCTC, **ENCODER, **small)
    return speech, (noise(1, 16000 if real else 200),)


@model
def detr(real):
    """Detection. The checkpoint's backbone needs another library, so the full-size form has random weights too."""
    backbone = transformers.ResNetConfig(**({} if real else RESNET), out_indices=[4 if real else 2])
    detector = pretrained(
        False, "", transformers.DetrForObjectDetection, backbone_config=backbone, **({} if real else SEQ2SEQ)
    )
    return detector, (noise(1, 3, *[256 if real else 32] * 2),)


@model
def segformer(real):
    """Segmentation, with bilinear interpolation and depthwise convolutions. It has random weights."""
    small = {
        "num_encoder_blocks": 2,
        "depths": [1, 1],
        "sr_ratios": [2, 1],
        "hidden_sizes": [8, 16],
        "decoder_hidden_size": 16,
        "patch_sizes": [7, 3],
        "strides": [4, 2],
        "num_attention_heads": [1, 2],
        "mlp_ratios": [2, 2],
    }
    segmenter = pretrained(False, "", transformers.SegformerForSemanticSegmentation, **({} if real else small))
    return segmenter, (noise(1, 3, *[128 if real else 32] * 2),)


@model
def t5(real):
    """An encoder and a decoder, with tied weights, relative positions and a cache among the outputs."""
    small = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 2, "vocab_size": 100}
    inputs = tokens(2, 12, 3) | {"decoder_input_ids": tokens(2, 5)["input_ids"]}
    return pretrained(real, "google-t5/t5-small", transformers.T5ForConditionalGeneration, **small), inputs


@model
def dinov2(real):
    """Bicubic interpolation of its positions."""
    return pretrained(real, "facebook/dinov2-small", transformers.Dinov2Model, **ENCODER), (noise(1, 3, 56, 70),)


@model
def mpnet(real):
    """Positions from a cumulative sum."""
    return pretrained(real, "sentence-transformers/all-mpnet-base-v2", transformers.MPNetModel, **ENCODER), tokens(
        2, 16, 4
    )


@model
def llama(real):
    """Rotary positions, grouped heads and a gated feed-forward layer."""
    small = {**ENCODER, "num_key_value_heads": 1, "vocab_size": 100}
    return pretrained(
        real, "HuggingFaceTB/SmolLM2-135M-Instruct", transformers.LlamaForCausalLM, **small
    ).float(), tokens(2, 12, -3)


@model
def gpt2_step(real):
    """One token, with the cache of those before it as an input."""
    gpt2, inputs = distilgpt2(real)
    with torch.no_grad():
        cache = gpt2(**inputs).past_key_values
    return gpt2, {**tokens(2, 17, -5), "input_ids": tokens(2, 1)["input_ids"], "past_key_values": cache}


@model
def upsampler(real):
    """Transposed convolution, instance norm, pixel shuffle, reflection and nearest-neighbour resizing."""
    nn, width = torch.nn, 64 if real else 4
    layers = [
        nn.ReflectionPad2d(1),
        nn.utils.parametrizations.weight_norm(nn.Conv2d(3, width, 3)),
        nn.InstanceNorm2d(width),
    ]
    layers += [
        nn.PReLU(),
        nn.ConvTranspose2d(width, 12, 4, 2, 1),
        nn.PixelShuffle(2),
        nn.Upsample(scale_factor=2),
        nn.Tanh(),
    ]
    return nn.Sequential(*layers).eval(), (noise(1, 3, width, width),)


@model
def keras_unet(real):
    """Segmentation, with skips, a transposed convolution and bilinear resizing."""
    from keras import Input, Model, layers

    size, width = (128, 32) if real else (8, 4)
    image = Input((size, size, 3))
    skip = layers.SeparableConv2D(width, 3, padding="same", activation="swish")(image)
    low = layers.Conv2D(width, 3, padding="same", dilation_rate=2)(layers.AveragePooling2D(2)(skip))
    ups = [layers.Conv2DTranspose(width, 3, 2, "same")(low), layers.UpSampling2D(2, interpolation="bilinear")(low)]
    classes = layers.Conv2D(5, 1, activation="softmax")(layers.Concatenate()([skip, *ups]))
    return Model(image, classes), (noise(1, size, size, 3).numpy(),)


@model
def keras_gru(real):
    """Both directions, over masked tokens."""
    from keras import Input, Sequential, layers

    width = 128 if real else 8
    parts = [layers.Embedding(100, width, mask_zero=True), layers.Bidirectional(layers.GRU(width)), layers.Dense(2)]
    inputs = tokens(2, 6, 2)
    return Sequential([Input((6,), dtype="int64"), *parts]), ((inputs["input_ids"] * inputs["attention_mask"]).numpy(),)


def onnx_minilm(real):
    from huggingface_hub import hf_hub_download

    inputs = {name: tensor.numpy() for name, tensor in tokens(2, 24, 5).items()}
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), inputs | {
        "token_type_ids": np.zeros((2, 24), int)
    }


def check(build):
    try:
        subject, inputs = build(real=True)
        start = time.perf_counter()
        runner = shark.SharkRunner(subject, inputs)
    except (shark.SharkError, OSError) as error:
        print(f"{build.__name__}: FAILED: {error}")
        return False
    built = time.perf_counter()
    runner.forward(inputs)
    times = f"built in {built - start:.0f} s, runs in {(time.perf_counter() - built) * 1e3:.0f} ms"
    print(f"{build.__name__}: relative error {runner.relative_error:.1e}, {times}", flush=True)
    return True


if __name__ == "__main__":
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    everything = MODELS | {"onnx_minilm": onnx_minilm}
    results = [check(everything[name]) for name in sys.argv[1:] or everything]
    sys.exit(not all(results))
