//! Maps the ranks' shards to GPT-2's tensors. A tensor is only put together when it is read.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;

use super::gpt_config::GptConfig;
use super::partition::Partition;
use super::shards::{SAME_SAVE_HELP, Shard, Shards};
use crate::backend::HostData;
use crate::checkpoint::lazy_tensor::LazyTensor;
use crate::checkpoint::weights::Weights;
use crate::util::error::{Error, Result};

const WORD_EMBEDDINGS: &str = "embedding.word_embeddings.weight";
/// The last pipeline stage's copy of the word embeddings, which it uses as the tied LM head.
const TIED_HEAD: &str = "word_embeddings.weight";

/// A resharded checkpoint keeps the vocabulary padding of its first TP size, which is taken to be at most this.
const MAX_ORIGINAL_TP_SIZE: usize = 8;

/// Returns the tensors under the names of a GPT-2 that trlX saved, without Megatron's padding of the vocabulary.
pub fn merge_as_gpt2(shards: Shards, config: &GptConfig, vocab_size: usize) -> Result<Weights> {
    let padded_vocab_size = padded_vocab_size(&shards, config, vocab_size)?;
    let mut merger = Merger { config, stages: shards.stages, merged: BTreeMap::new(), vocab_size, padded_vocab_size };
    merger.merge_embeddings_and_head()?;
    merger.merge_layer_norm(merger.last_stage(), "encoder.final_layernorm", "transformer.ln_f")?;
    for layer in 0..config.num_layers {
        merger.merge_decoder_layer(layer)?;
    }
    merger.merge_ilql_heads()?;
    merger.check_nothing_is_left()?;
    Ok(Weights::new(&shards.path, merger.merged))
}

/// Returns the number of rows of the word embeddings, after checking that it fits the tokenizer's `vocab_size`.
fn padded_vocab_size(shards: &Shards, config: &GptConfig, vocab_size: usize) -> Result<usize> {
    let first_stage = &shards.stages[0];
    let tp_size = first_stage.len();
    let [rows_per_rank, _] = matrix_shape(&first_stage[0], WORD_EMBEDDINGS)?;
    let padded = rows_per_rank * tp_size;
    let padding_limit = match config.make_vocab_size_divisible_by {
        Some(multiple) => multiple * tp_size.max(MAX_ORIGINAL_TP_SIZE),
        None => usize::MAX,
    };
    if padded < vocab_size || padded - vocab_size >= padding_limit {
        let problem = format!("the model has {padded} rows for tokens, which does not fit a tokenizer of {vocab_size}");
        let help = "put the model's own tokenizer.json beside its YAML file";
        return Err(Error::input(shards.path.display(), problem, help));
    }
    Ok(padded)
}

/// Moves tensors out of the shards and into `merged`.
struct Merger<'a> {
    config: &'a GptConfig,
    /// The shards, indexed by pipeline stage and then by tensor-parallel rank.
    stages: Vec<Vec<Shard>>,
    merged: BTreeMap<String, LazyTensor>,
    vocab_size: usize,
    padded_vocab_size: usize,
}

/// One of the linear layers of a decoder layer.
struct LinearSpec {
    megatron_name: &'static str,
    gpt2_name: &'static str,
    partition: Partition,
    in_features: usize,
    out_features: usize,
}

fn decoder_linears(config: &GptConfig) -> [LinearSpec; 4] {
    let &GptConfig { hidden_size, ffn_hidden_size, num_attention_heads, .. } = config;
    [
        LinearSpec {
            megatron_name: "self_attention.query_key_value",
            gpt2_name: "attn.c_attn",
            partition: Partition::InterleavedQkv { head_dim: hidden_size / num_attention_heads },
            in_features: hidden_size,
            out_features: 3 * hidden_size,
        },
        LinearSpec {
            megatron_name: "self_attention.dense",
            gpt2_name: "attn.c_proj",
            partition: Partition::Columns,
            in_features: hidden_size,
            out_features: hidden_size,
        },
        LinearSpec {
            megatron_name: "mlp.dense_h_to_4h",
            gpt2_name: "mlp.c_fc",
            partition: Partition::Rows,
            in_features: hidden_size,
            out_features: ffn_hidden_size,
        },
        LinearSpec {
            megatron_name: "mlp.dense_4h_to_h",
            gpt2_name: "mlp.c_proj",
            partition: Partition::Columns,
            in_features: ffn_hidden_size,
            out_features: hidden_size,
        },
    ]
}

impl Merger<'_> {
    fn last_stage(&self) -> usize {
        self.stages.len() - 1
    }

    fn merge_embeddings_and_head(&mut self) -> Result<()> {
        let &GptConfig { hidden_size, max_position_embeddings, .. } = self.config;
        let last_stage = self.last_stage();

        let mut word_embeddings = self.take_unpadded(0, WORD_EMBEDDINGS, Partition::Rows, &[hidden_size])?;
        if !self.config.tie_word_embeddings {
            let lm_head = self.take_unpadded(last_stage, "output_layer.weight", Partition::Rows, &[hidden_size])?;
            self.merged.insert("lm_head.weight".into(), lm_head);
        } else if self.stages[last_stage][0].tensors.contains_key(TIED_HEAD) {
            let tied_head = self.take_unpadded(last_stage, TIED_HEAD, Partition::Rows, &[hidden_size])?;
            word_embeddings = verified_replica(TIED_HEAD, vec![word_embeddings, tied_head]);
        }
        self.merged.insert("transformer.wte.weight".into(), word_embeddings);

        let shape = [max_position_embeddings, hidden_size];
        let position_embeddings =
            self.take(0, "embedding.position_embeddings.weight", Partition::Replicated, &shape)?;
        self.merged.insert("transformer.wpe.weight".into(), position_embeddings);
        Ok(())
    }

    fn merge_layer_norm(&mut self, stage: usize, source: &str, target: &str) -> Result<()> {
        let shape = [self.config.hidden_size];
        for parameter in ["weight", "bias"] {
            let tensor = self.take(stage, &format!("{source}.{parameter}"), Partition::Replicated, &shape)?;
            self.merged.insert(format!("{target}.{parameter}"), tensor);
        }
        Ok(())
    }

    fn merge_decoder_layer(&mut self, layer: usize) -> Result<()> {
        let layers_per_stage = self.config.num_layers / self.stages.len();
        let stage = layer / layers_per_stage;
        // Each stage counts its layers from 0.
        let source = format!("encoder.layers.{}", layer % layers_per_stage);
        let target = format!("transformer.h.{layer}");

        self.merge_layer_norm(stage, &format!("{source}.input_layernorm"), &format!("{target}.ln_1"))?;
        self.merge_layer_norm(stage, &format!("{source}.post_attention_layernorm"), &format!("{target}.ln_2"))?;
        for linear in decoder_linears(self.config) {
            let LinearSpec { megatron_name, gpt2_name, partition, in_features, out_features } = linear;
            let weight_name = format!("{source}.{megatron_name}.weight");
            let bias_name = format!("{source}.{megatron_name}.bias");
            let mut weight = self.take(stage, &weight_name, partition, &[out_features, in_features])?;
            let bias = self.take(stage, &bias_name, partition.for_bias(), &[out_features])?;
            // GPT-2's `Conv1D` stores [in_features, out_features].
            weight.transpose();
            self.merged.insert(format!("{target}.{gpt2_name}.weight"), weight);
            self.merged.insert(format!("{target}.{gpt2_name}.bias"), bias);
        }
        Ok(())
    }

    /// Merges the value head and the Q heads that trlX's ILQL adds, if there are any.
    fn merge_ilql_heads(&mut self) -> Result<()> {
        let names = self.stages[self.last_stage()][0].tensors.keys();
        let heads: Vec<String> = names
            .filter_map(|name| name.strip_prefix("other_heads.")?.strip_suffix(".0.layer.weight"))
            .map(str::to_owned)
            .collect();
        for head in heads {
            self.merge_ilql_head(&head)?;
        }
        Ok(())
    }

    /// Merges one head, which is a `Sequential` of a linear layer, an activation and another linear layer.
    fn merge_ilql_head(&mut self, head: &str) -> Result<()> {
        const INPUT_LAYER: usize = 0;
        const OUTPUT_LAYER: usize = 2;
        let stage = self.last_stage();
        let tp_size = self.stages[stage].len();
        let mut in_features = self.config.hidden_size;
        for layer in [INPUT_LAYER, OUTPUT_LAYER] {
            let weight_name = format!("other_heads.{head}.{layer}.layer.weight");
            let bias_name = format!("other_heads.{head}.{layer}.layer.bias");
            // trlX splits a layer along its longer side, which the shape of a shard gives away.
            let [rows, columns] = matrix_shape(&self.stages[stage][0], &weight_name)?;
            let (partition, out_features) =
                if columns == in_features { (Partition::Rows, rows * tp_size) } else { (Partition::Columns, rows) };

            let has_output_per_token = layer == OUTPUT_LAYER && head != "v_head";
            let weight;
            let bias;
            if has_output_per_token {
                weight = self.take_unpadded(stage, &weight_name, partition, &[in_features])?;
                bias = self.take_unpadded(stage, &bias_name, partition.for_bias(), &[])?;
            } else {
                weight = self.take(stage, &weight_name, partition, &[out_features, in_features])?;
                bias = self.take(stage, &bias_name, partition.for_bias(), &[out_features])?;
            }
            self.merged.insert(format!("ilql_heads.{head}.{layer}.weight"), weight);
            self.merged.insert(format!("ilql_heads.{head}.{layer}.bias"), bias);
            in_features = out_features;
        }
        Ok(())
    }

    fn check_nothing_is_left(&self) -> Result<()> {
        for shard in self.stages.iter().flatten() {
            if let Some(name) = shard.tensors.keys().next() {
                let problem = "a GPT-2 has no such tensor, so this variant is not supported";
                return Err(tensor_error(&shard.display_path, name, problem));
            }
        }
        Ok(())
    }

    /// Takes a tensor of shape `[padded_vocab_size, ..row_shape]`, and returns its first `vocab_size` rows.
    fn take_unpadded(
        &mut self,
        stage: usize,
        name: &str,
        partition: Partition,
        row_shape: &[usize],
    ) -> Result<LazyTensor> {
        let padded_shape = [&[self.padded_vocab_size], row_shape].concat();
        let shape = [&[self.vocab_size], row_shape].concat();
        let numel = shape.iter().product();
        let padded = self.take(stage, name, partition, &padded_shape)?;
        let file = padded.file.clone();
        Ok(LazyTensor::new(&file, padded.dtype, shape, move || {
            let mut values = padded.load()?;
            match &mut values {
                HostData::F32(values) => values.truncate(numel),
                HostData::Bf16(values) => values.truncate(numel),
            }
            Ok(values)
        }))
    }

    /// Removes a tensor from every shard of a stage, and returns the merged tensor, which must have this `shape`.
    fn take(&mut self, stage: usize, name: &str, partition: Partition, shape: &[usize]) -> Result<LazyTensor> {
        let tp_size = self.stages[stage].len();
        let expected_shape = partition.shard_shape(shape, tp_size);
        let mut parts: Vec<LazyTensor> = Vec::with_capacity(tp_size);
        for shard in &mut self.stages[stage] {
            let file = &shard.display_path;
            let part = shard.tensors.remove(name).ok_or_else(|| tensor_error(file, name, "it is missing"))?;
            if Some(&part.shape) != expected_shape.as_ref() {
                let problem =
                    format!("its shape {:?} is not one of {tp_size} shares of the YAML's {shape:?}", part.shape);
                return Err(tensor_error(file, name, problem));
            }
            if !part.has_supported_dtype() || parts.first().is_some_and(|first| first.dtype != part.dtype) {
                let problem = format!("it is {}, and all ranks must have f32, f16 or bf16 alike", part.dtype);
                return Err(tensor_error(file, name, problem));
            }
            parts.push(part);
        }
        if let Partition::Replicated = partition {
            return Ok(verified_replica(name, parts));
        }
        let first = parts[0].clone();
        Ok(LazyTensor::new(&first.file, first.dtype, shape.to_vec(), move || {
            let values = parts.iter().map(LazyTensor::load).collect::<Result<Vec<_>>>()?;
            Ok(HostData::concat_ranges(&values, &partition.merge_ranges(&parts[0].shape, tp_size)))
        }))
    }
}

/// Returns the first of the `replicas`, as a tensor that checks when it is read that all of them are equal.
fn verified_replica(name: &str, replicas: Vec<LazyTensor>) -> LazyTensor {
    let name = name.to_owned();
    let first = replicas[0].clone();
    LazyTensor::new(&first.file, first.dtype, first.shape.clone(), move || {
        let values = replicas[0].load()?;
        for replica in &replicas[1..] {
            if replica.load()?.bytes() != values.bytes() {
                let problem = format!("the replicas disagree: this copy is not that in {}", replicas[0].file.display());
                return Err(tensor_error(&replica.file, &name, problem));
            }
        }
        Ok(values)
    })
}

fn matrix_shape(shard: &Shard, name: &str) -> Result<[usize; 2]> {
    match shard.tensors.get(name).map(|tensor| tensor.shape.as_slice()) {
        Some(&[rows, columns]) => Ok([rows, columns]),
        _ => Err(tensor_error(&shard.display_path, name, "it is missing, or no matrix")),
    }
}

fn tensor_error(shard_path: &Path, name: &str, problem: impl Display) -> Error {
    Error::input(format!("{}, tensor `{name}`", shard_path.display()), problem, SAME_SAVE_HELP)
}
