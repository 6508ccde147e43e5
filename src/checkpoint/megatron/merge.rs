//! How the ranks' pieces make up each tensor. A tensor is put together only when it is read.

use std::collections::BTreeMap;
use std::ops::Range;

use safetensors::Dtype;

use super::shards::{SAME_SAVE, Shard, Shards};
use super::yaml::Sizes;
use crate::backend::HostData;
use crate::checkpoint::{LazyTensor, Weights};
use crate::util::error::{Error, Result};

const EMBEDDING: &str = "embedding.word_embeddings.weight";
/// The last stage's copy of it, as the head.
const TIED_COPY: &str = "word_embeddings.weight";

/// How the tensor-parallel ranks divide a tensor.
#[derive(Clone, Copy)]
enum Cut {
    /// Each has all of it.
    Replicated,
    Rows,
    Columns,
    /// By rows, which run head by head, and within a head through q, k and v. They are joined with all of q first.
    Heads {
        width: usize,
    },
}

struct Merger {
    stages: Vec<Vec<Shard>>,
    merged: BTreeMap<String, LazyTensor>,
    /// Rows of a table as Megatron pads it, and those that have a token.
    vocabulary: [usize; 2],
}

fn fault(shard: &std::path::Path, name: &str, problem: impl std::fmt::Display) -> Error {
    Error::input(format!("{}, tensor `{name}`", shard.display()), problem, SAME_SAVE)
}

/// Under the names of a GPT-2 that trlX saved, with tables cut to the tokenizer's `vocabulary`.
pub fn as_gpt2(Shards { given, stages }: Shards, sizes: &Sizes, vocabulary: usize) -> Result<Weights> {
    let (&Sizes { hidden, positions, .. }, last, ranks) = (sizes, stages.len() - 1, stages[0].len());
    let mut merger = Merger { stages, merged: BTreeMap::new(), vocabulary: [0; 2] };
    let padded = merger.shape(0, EMBEDDING)?[0] * ranks;
    // A checkpoint that was split anew keeps the padding of its first split, which had at most this many ranks.
    let most_padding = sizes.vocabulary_multiple.map_or(usize::MAX, |multiple| multiple * ranks.max(8));
    if padded < vocabulary || padded - vocabulary >= most_padding {
        let problem = format!("the model has {padded} rows for tokens, which does not fit a tokenizer of {vocabulary}");
        return Err(Error::input(given.display(), problem, "put the model's own tokenizer.json beside its YAML file"));
    }
    merger.vocabulary = [padded, vocabulary];
    let mut embedding = merger.table(0, EMBEDDING, Cut::Rows, &[hidden])?;
    if !sizes.is_tied {
        let head = merger.table(last, "output_layer.weight", Cut::Rows, &[hidden])?;
        merger.merged.insert("lm_head.weight".into(), head);
    } else if merger.stages[last][0].tensors.contains_key(TIED_COPY) {
        embedding = agreed(TIED_COPY, vec![embedding, merger.table(last, TIED_COPY, Cut::Rows, &[hidden])?]);
    }
    let of_positions = merger.take(0, "embedding.position_embeddings.weight", Cut::Replicated, &[positions, hidden])?;
    merger
        .merged
        .extend([("transformer.wte.weight".into(), embedding), ("transformer.wpe.weight".into(), of_positions)]);
    merger.norm(last, "encoder.final_layernorm", "transformer.ln_f", hidden)?;
    (0..sizes.layers).try_for_each(|layer| merger.block(layer, sizes))?;
    merger.heads(last, hidden)?;
    match merger.stages.iter().flatten().find_map(|shard| Some((shard, shard.tensors.keys().next()?))) {
        Some((shard, name)) => {
            Err(fault(&shard.file, name, "a GPT-2 has no such tensor, so this variant is not supported"))
        }
        None => Ok(Weights::new(&given, merger.merged)),
    }
}

impl Merger {
    /// That of a matrix's piece on the first rank.
    fn shape(&self, stage: usize, name: &str) -> Result<[usize; 2]> {
        let shard = &self.stages[stage][0];
        let shape = shard.tensors.get(name).and_then(|entry| entry.shape[..].try_into().ok());
        shape.ok_or_else(|| fault(&shard.file, name, "it is missing, or no matrix"))
    }

    fn norm(&mut self, stage: usize, from: &str, to: &str, hidden: usize) -> Result<()> {
        ["weight", "bias"].into_iter().try_for_each(|kind| {
            let entry = self.take(stage, &format!("{from}.{kind}"), Cut::Replicated, &[hidden])?;
            self.merged.insert(format!("{to}.{kind}"), entry);
            Ok(())
        })
    }

    fn block(&mut self, layer: usize, &Sizes { layers, hidden, intermediate, heads, .. }: &Sizes) -> Result<()> {
        // Each stage counts its layers from 0.
        let each = layers / self.stages.len();
        let (stage, from, to) =
            (layer / each, format!("encoder.layers.{}", layer % each), format!("transformer.h.{layer}"));
        for (own, other) in [("input_layernorm", "ln_1"), ("post_attention_layernorm", "ln_2")] {
            self.norm(stage, &format!("{from}.{own}"), &format!("{to}.{other}"), hidden)?;
        }
        for (own, other, cut, shape) in [
            (
                "self_attention.query_key_value",
                "attn.c_attn",
                Cut::Heads { width: hidden / heads },
                [3 * hidden, hidden],
            ),
            ("self_attention.dense", "attn.c_proj", Cut::Columns, [hidden, hidden]),
            ("mlp.dense_h_to_4h", "mlp.c_fc", Cut::Rows, [intermediate, hidden]),
            ("mlp.dense_4h_to_h", "mlp.c_proj", Cut::Columns, [hidden, intermediate]),
        ] {
            let mut weight = self.take(stage, &format!("{from}.{own}.weight"), cut, &shape)?;
            let bias = self.take(stage, &format!("{from}.{own}.bias"), cut.of_bias(), &shape[..1])?;
            weight.transpose();
            self.merged.extend([(format!("{to}.{other}.weight"), weight), (format!("{to}.{other}.bias"), bias)]);
        }
        Ok(())
    }

    /// A layer of ILQL's heads is cut along its longer side, which its pieces' shapes give away.
    fn heads(&mut self, stage: usize, hidden: usize) -> Result<()> {
        let head = |name: &String| Some(name.strip_prefix("other_heads.")?.strip_suffix(".0.layer.weight")?.to_owned());
        for head in Vec::from_iter(self.stages[stage][0].tensors.keys().filter_map(head)) {
            let mut inputs = hidden;
            for layer in [0, 2] {
                let [weight, bias] = ["weight", "bias"].map(|kind| format!("other_heads.{head}.{layer}.layer.{kind}"));
                let ([rows, columns], ranks) = (self.shape(stage, &weight)?, self.stages[stage].len());
                let (cut, outputs) = if columns == inputs { (Cut::Rows, rows * ranks) } else { (Cut::Columns, rows) };
                let entries = match layer == 2 && head != "v_head" {
                    true => {
                        [self.table(stage, &weight, cut, &[inputs])?, self.table(stage, &bias, cut.of_bias(), &[])?]
                    }
                    false => [
                        self.take(stage, &weight, cut, &[outputs, inputs])?,
                        self.take(stage, &bias, cut.of_bias(), &[outputs])?,
                    ],
                };
                let names = ["weight", "bias"].map(|kind| format!("ilql_heads.{head}.{layer}.{kind}"));
                self.merged.extend(names.into_iter().zip(entries));
                inputs = outputs;
            }
        }
        Ok(())
    }

    /// A tensor with a row of this shape for each token, without its padding.
    fn table(&mut self, stage: usize, name: &str, cut: Cut, row: &[usize]) -> Result<LazyTensor> {
        let [padded, kept] = self.vocabulary.map(|rows| [&[rows], row].concat());
        let (whole, len) = (self.take(stage, name, cut, &padded)?, kept.iter().product());
        let values = move || {
            let mut values = (whole.values)()?;
            match &mut values {
                HostData::F32(values) => values.truncate(len),
                HostData::Bf16(values) => values.truncate(len),
            }
            Ok(values)
        };
        Ok(LazyTensor::new(&whole.file, whole.dtype, kept, values))
    }

    /// Removes the pieces of a tensor of this `shape` from the shards.
    fn take(&mut self, stage: usize, name: &str, cut: Cut, shape: &[usize]) -> Result<LazyTensor> {
        let (ranks, mut pieces) = (self.stages[stage].len(), Vec::<LazyTensor>::new());
        let expected = cut.piece(shape, ranks);
        for Shard { file, tensors, .. } in &mut self.stages[stage] {
            let piece = tensors.remove(name).ok_or_else(|| fault(file, name, "it is missing"))?;
            if Some(&piece.shape) != expected.as_ref() {
                let problem =
                    format!("its shape {:?} is not one of {ranks} shares of the YAML's {shape:?}", piece.shape);
                return Err(fault(file, name, problem));
            }
            let is_readable = matches!(piece.dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16);
            if !is_readable || pieces.first().is_some_and(|first| first.dtype != piece.dtype) {
                return Err(fault(
                    file,
                    name,
                    format!("it is {}, and all ranks must have f32, f16 or bf16 alike", piece.dtype),
                ));
            }
            pieces.push(piece);
        }
        if let Cut::Replicated = cut {
            return Ok(agreed(name, pieces));
        }
        let LazyTensor { file, dtype, shape: piece, .. } = pieces[0].clone();
        let values = move || {
            let pieces = pieces.iter().map(|piece| (piece.values)()).collect::<Result<Vec<_>>>()?;
            Ok(HostData::concat_ranges(&pieces, &cut.stretches(&piece, ranks)))
        };
        Ok(LazyTensor::new(&file, dtype, shape.to_vec(), values))
    }
}

/// The first of `copies`, which is read only together with the others.
fn agreed(name: &str, copies: Vec<LazyTensor>) -> LazyTensor {
    let (name, LazyTensor { file, dtype, shape, .. }) = (name.to_owned(), copies[0].clone());
    LazyTensor::new(&file, dtype, shape, move || {
        let first = (copies[0].values)()?;
        for copy in &copies[1..] {
            if (copy.values)()?.bytes() != first.bytes() {
                let problem = format!("the replicas disagree: this copy is not that in {}", copies[0].file.display());
                return Err(fault(&copy.file, &name, problem));
            }
        }
        Ok(first)
    })
}

impl Cut {
    fn of_bias(self) -> Self {
        if let Self::Columns = self { Self::Replicated } else { self }
    }

    /// The shape of each rank's piece, if the whole can be shared out evenly.
    fn piece(self, whole: &[usize], ranks: usize) -> Option<Vec<usize>> {
        let (axis, unit) = match self {
            Self::Replicated => return Some(whole.to_vec()),
            Self::Rows => (0, 1),
            Self::Columns => (1, 1),
            Self::Heads { width } => (0, 3 * width),
        };
        let mut piece = whole.to_vec();
        piece[axis] /= ranks;
        whole[axis].is_multiple_of(unit * ranks).then_some(piece)
    }

    /// The whole tensor as stretches of the ranks' pieces.
    fn stretches(self, piece: &[usize], ranks: usize) -> Vec<(usize, Range<usize>)> {
        let (rows, columns) = (piece[0], piece.get(1).copied().unwrap_or(1));
        let stretch = |rank, row: usize, count: usize| (rank, row * columns..(row + count) * columns);
        match self {
            Self::Replicated | Self::Rows => (0..ranks).map(|rank| stretch(rank, 0, rows)).collect(),
            Self::Columns => (0..rows).flat_map(|row| (0..ranks).map(move |rank| stretch(rank, row, 1))).collect(),
            Self::Heads { width } => {
                let heads = (0..ranks).flat_map(|rank| (0..rows).step_by(3 * width).map(move |first| (rank, first)));
                (0..3)
                    .flat_map(|part| heads.clone().map(move |(rank, first)| stretch(rank, first + part * width, width)))
                    .collect()
            }
        }
    }
}
