"""Both papers layer by layer, in PyTorch's stock functions on [B, C, D, H, W].

Each function takes the fast module only for its weights, and states their sizes itself.
"""

import math

import torch
import torch.nn.functional as F


def conv(x, layer, size=1, outputs=None, **options):
    weight = layer.weight
    if weight.ndim == 2:
        weight = weight[..., None, None, None]
    assert weight.shape[2:] == (size,) * 3 and outputs in (None, len(weight))
    options.setdefault("padding", size // 2)
    return F.conv3d(x, weight, layer.bias, **options)


def group_norm(x, layer, groups=8):
    return F.group_norm(x, groups, layer.weight, layer.bias)


def trilinear(x, factor):
    return F.interpolate(x, scale_factor=factor, mode="trilinear")


def padded_and_cropped(layers, network, x, multiple):
    size = x.shape[2:]
    x = F.pad(x, [n for side in reversed(size) for n in (0, math.ceil(side / multiple) * multiple - side)])
    outputs = []
    for y in layers(network, x):
        d, h, w = (round(side * y.shape[2] / x.shape[2]) for side in size)
        outputs.append(y[..., :d, :h, :w])
    return outputs


# GMLN-BTS


def m2ae(m, x):
    def basic(x, unit, size=1):
        return F.relu(conv(x, unit[0], size, 4))

    y1 = basic(x, m.point)
    y2 = basic(basic(x, m.near[0]), m.near[1], 3)
    y3 = basic(basic(x, m.far[0]), m.far[1], 5)
    y4 = basic(F.avg_pool3d(x, 3, 1, 1), m.pooled)
    y = torch.cat([y1, y2, y3, y4], 1)
    return conv(F.relu(group_norm(y, m.norm, 4)), m.residual, 1, 16) + y


def g2mcim(m, z, sources=1):
    v = [modality.mean((2, 3, 4)) for modality in z]
    outputs = []
    for i, (first, _, second) in enumerate(m.relations):
        a = torch.stack([second(F.leaky_relu(first(torch.cat([v[i], v_j], 1)))) for v_j in v])
        s = a.exp() * sources / (a.exp() * sources).sum(0)
        outputs.append(z[i] + sum(s_j[..., None, None, None] * z_j for s_j, z_j in zip(s, z, strict=True)))
    return outputs


def layer_norm(x, layer):
    return F.layer_norm(x.movedim(1, -1), x.shape[1:2], layer.weight, layer.bias).movedim(-1, 1)


def transformer_block(m, x, heads, reduction):
    def by_head(t):
        return t.flatten(2).unflatten(1, (heads, -1))

    t = layer_norm(x, m.attention_norm)
    query = by_head(conv(t, m.attention.query))
    if reduction > 1:
        t = layer_norm(
            conv(t, m.attention.reduce[0], reduction, stride=reduction, padding=0), m.attention.reduce[1]
        )
    key, value = map(by_head, conv(t, m.attention.key_value).chunk(2, 1))
    weights = (query.mT @ key / math.sqrt(query.shape[2])).softmax(-1)
    x = x + conv((value @ weights.mT).reshape(x.shape), m.attention.output)
    expand, depthwise, _, contract = m.feed_forward
    t = conv(layer_norm(x, m.feed_forward_norm), expand, 1, 4 * x.shape[1])
    return x + conv(F.gelu(conv(t, depthwise, 3, groups=t.shape[1])), contract)


def transposed(x, layer, size, stride):
    assert layer.weight.shape[1:] == (16, size, size, size)
    return F.conv_transpose3d(x, layer.weight, layer.bias, stride, size // 2, stride - 1)


def vrum(m, x):
    interpolated = F.pad(trilinear(x, 2), (1,) * 6, mode="replicate")
    x_trans = transposed(F.leaky_relu(conv(interpolated, m.smooth, 3, 16, padding=0)), m.sharpen, 3, 1)
    x_out = F.relu(
        m.norm(
            conv(torch.cat([transposed(x, m.fine, 3, 2), transposed(x, m.coarse, 5, 2)], 1), m.scale_fusion)
        )
    )
    return conv(torch.cat([x_trans, x_out], 1), m.branch_fusion)


def gmln(
    network,
    x,
    *,
    modality_encoders=True,
    graph_interaction=True,
    refined_upsampling=True,
    skip=False,
    sources=1,  # [modalities, batch, 1]: 1 for those in the graph's softmax, else 0
    widths=(32, 64, 160, 256),
    depths=(2, 2, 2, 2),
    **_,
):
    def layers(network, x):
        stem, decoder = network.encoder.stem, network.decoder
        if modality_encoders or graph_interaction:
            pairs = zip(stem.encoders, x.split(1, 1), strict=True)
            z = [m2ae(m, t) if modality_encoders else conv(t, m) for m, t in pairs]
            x = conv(torch.cat(g2mcim(stem.graph, z, sources) if graph_interaction else z, 1), stem.fusion)
        stem_output, stages = x, []
        for m, size, stride, width, depth, reduction in zip(
            network.encoder.stages, (7, 3, 3, 3), (4, 2, 2, 2), widths, depths, (4, 2, 1, 1), strict=True
        ):
            x = layer_norm(conv(x, m.embedding, size, width, stride=stride), m.embedding_norm)
            assert len(m.blocks) == depth
            for block in m.blocks:
                x = transformer_block(block, x, width // 32, reduction)
            x = layer_norm(x, m.norm)
            stages.append(x)
        d, h, w = stages[0].shape[2:]
        resized = [
            trilinear(conv(t, decoder.projections[i]), 2**i)[..., :d, :h, :w] for i, t in enumerate(stages)
        ]
        features = [F.relu(group_norm(conv(torch.cat(resized, 1), decoder.fusion), decoder.norm))]
        if refined_upsampling:
            for m in decoder.upsamplings:
                features.insert(0, vrum(m, features[0]))
        else:
            features.insert(0, trilinear(features[0], 4))
        if skip:
            features[0] = features[0] + conv(stem_output, decoder.skip, 3)
        return [conv(t, head) for head, t in zip(decoder.seg_layers, features, strict=False)]

    return padded_and_cropped(layers, network, x, 16)


# HMNet


def unit(x, m, size=1, *, relu=False, depthwise=False, stride=1):
    x = group_norm(
        conv(x, m[0], 3 if depthwise else size, stride=stride, groups=x.shape[1] if depthwise else 1), m[1]
    )
    return F.relu(x) if relu else x


def channel_shuffle(kept, changed):
    return torch.cat([kept, changed], 1).unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def lcc(m, branches):
    kept, active = zip(*(x.chunk(2, 1) for x in branches), strict=True)
    pooled = torch.cat([F.adaptive_avg_pool3d(x, active[-1].shape[2:]) for x in active], 1).mean((2, 3, 4))
    kernel = m.cross_resolution.weight
    assert kernel.shape[-1] == {48: 3, 112: 3, 240: 5}.get(pooled.shape[1], kernel.shape[-1])  # eq. 1
    weights = F.conv1d(pooled[:, None], kernel, padding=kernel.shape[-1] // 2)[:, 0].sigmoid()
    outputs = []
    for i, weight in enumerate(weights.split([x.shape[1] for x in active], 1)):
        depthwise, swu = m.branches[i]
        x = unit(active[i] * weight[..., None, None, None], depthwise, depthwise=True)
        squeezed = F.relu(conv(F.adaptive_avg_pool3d(x, 1), swu.weights[0]))
        outputs.append(channel_shuffle(kept[i], x * conv(squeezed, swu.weights[2]).sigmoid()))
    return outputs


def shuffle_block(m, x):
    kept, active = x.chunk(2, 1)
    active = unit(unit(active, m.layers[0], relu=True), m.layers[1], depthwise=True)
    return channel_shuffle(kept, unit(active, m.layers[2], relu=True))


def bottleneck(m, x):
    return F.relu(x + unit(unit(unit(x, m.layers[0], relu=True), m.layers[1], 3, relu=True), m.layers[2]))


def dense_block(m, x):
    return F.relu(x + unit(x, m.layers, 3))


def down(m, x, fusion):
    for layer in m[:-1]:
        x = unit(x, layer, 3, stride=2, relu=fusion == "plain", depthwise=fusion != "plain")
    return unit(x, m[-1], 3, stride=2) if fusion == "plain" else unit(x, m[-1])


def up(m, x, factor, fusion, upsample_first):
    if upsample_first:
        x = unit(F.interpolate(x, scale_factor=factor), m.primary, relu=fusion == "lmrf")
    else:
        x = F.interpolate(unit(x, m.primary, relu=fusion == "lmrf"), scale_factor=factor)
    return torch.cat([x, unit(x, m.ghost, depthwise=True)], 1) if fusion == "lmrf" else x


def hmnet(
    network,
    x,
    *,
    block="lcc",
    fusion="lmrf",
    skip=True,
    stem_stride=2,
    upsample_first=True,
    widths=(32, 64, 128, 256),
    **_,
):
    def path(m, x, source, target):
        if source == target:
            return x
        return (
            down(m, x, fusion)
            if source < target
            else up(m, x, 2 ** (source - target), fusion, upsample_first)
        )

    def layers(network, x):
        encoder, decoder = network.encoder, network.decoder
        x = stem = unit(x, encoder.stem, 3, relu=True)
        for m in encoder.stem_halvings:
            x = unit(x, m, 3, stride=2, relu=True)
        branches = [x]
        for index, stage in enumerate(encoder.stages):
            if index < 3:
                branches.append(F.relu(down(stage.new_branch, branches[-1], fusion)))
            for m in stage.blocks:
                if block == "lcc":
                    branches = lcc(m, branches)
                elif block == "dense":
                    branches[:3] = map(dense_block, m.branches, branches[:3])
                else:
                    branches = list(
                        map(shuffle_block if block == "shuffle" else bottleneck, m.branches, branches)
                    )
            branches = [
                F.relu(sum(path(m, branches[source], source, target) for source, m in enumerate(paths)))
                for target, paths in enumerate(stage.fusion.paths)
            ]
        assert [t.shape[1] for t in branches] == list(widths)
        concatenated = torch.cat([trilinear(t, 2**level) for level, t in enumerate(branches)], 1)
        merged = F.relu(group_norm(conv(concatenated, decoder.merge, 3, widths[0]), decoder.norm))
        full = trilinear(merged, stem_stride)
        features = [full + stem if skip else full, merged, branches[1]]
        return [
            conv(t, head, size)
            for head, t, size in zip(decoder.seg_layers, features, (3, 1, 1), strict=False)
        ]

    return padded_and_cropped(layers, network, x, 8 * stem_stride)
