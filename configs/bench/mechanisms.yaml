# The mechanisms that `triptych bench` knows by name. A file of your own has the same form.
softmax: {name: Softmax, model.core.mixer: softmax}
none: {name: No mixing (control), model.core.mixer: none}
linear: {name: Linear attention, model.core.mixer: linear}
gla: {name: GLA, model.core.mixer: gla}
mamba2: {name: Mamba-2, model.core.mixer: mamba2}
delta: {name: DeltaNet, model.core.mixer: delta}
gated_delta: {name: Gated DeltaNet, model.core.mixer: gated_delta}
kda: {name: Kimi Delta Attention, model.core.mixer: kda}
delta_product: {name: DeltaProduct, model.core.mixer: delta_product}
latent: {name: Latent attention, model.core.mixer: latent}
differential: {name: Differential attention, model.core.mixer: differential}
forgetting: {name: Forgetting attention, model.core.mixer: forgetting}
sigmoid: {name: Sigmoid attention, model.core.mixer: sigmoid}

hybrid:
  name: Gated DeltaNet + softmax
  model.core.mixer: [gated_delta, softmax]
delta_beta2:
  name: DeltaNet, β up to 2
  model.core.mixer: delta
  model.core.mixer_args.max_beta: 2
alibi:
  name: Softmax with ALiBi
  model.core.positions: alibi
