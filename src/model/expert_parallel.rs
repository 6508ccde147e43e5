//! Expert parallelism: tokens travel to the ranks that hold their experts.
//!
//! Work goes in rounds of two all-to-alls: one for requests, and one for their results. A request says all that is
//! needed to answer it, and a request for a gradient brings its inputs again. So the ranks need not be at the same
//! layer, be going in the same direction, or have equally many passes. A rank that has finished, or never had a row,
//! keeps answering until all have finished.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use burn::tensor::Tensor;
use bytemuck::{cast_slice, pod_collect_to_vec};

use super::linear::RowAdapters;
use super::mlp::GatedMlp;
use crate::adapter::{ActiveAdapters, RowAdapterIds};
use crate::backend::{MaybeAutodiff, TransformerOps, from_host, to_host};
use crate::distributed::ProcessGroup;
use crate::util::error::Result;

/// The routed experts of one layer that this rank holds, by id. Without expert parallelism it holds all.
pub(super) type LocalExperts<B> = BTreeMap<usize, GatedMlp<B>>;

/// Sends this rank's tokens to their experts, and runs this rank's experts for the tokens of all.
pub(super) struct ExpertParallel<B: TransformerOps> {
    pub group: ProcessGroup,
    /// This rank's experts, by the index of their layer.
    pub local_experts: BTreeMap<usize, Arc<LocalExperts<B>>>,
    /// The number of experts in each sparse layer, on all ranks together.
    pub num_experts: usize,
    pub hidden_size: usize,
    pub device: B::Device,
    /// This rank's shard of the adapter that the group is working with.
    pub adapters: Mutex<Arc<ActiveAdapters<B>>>,
}

impl<B: TransformerOps> ExpertParallel<B> {
    /// Runs each row of `x`, which is `[rows, hidden_size]`, through its one of `expert_ids`, wherever that lives.
    pub fn forward<T: MaybeAutodiff<B>>(
        self: &Arc<Self>,
        layer: usize,
        expert_ids: Vec<u32>,
        x: Tensor<T, 2>,
        adapters: &RowAdapters<B>,
    ) -> Tensor<T, 2> {
        let this = Arc::clone(self);
        T::custom_op([x], |[x]| {
            let request = ExpertRequest {
                layer,
                is_base: adapters.active.is_base,
                expert_ids,
                dropout_keys: adapters.ids.dropout_keys.to_vec(),
                inputs: to_host(x),
                grad_outputs: Vec::new(),
            };
            let output = this.dispatch(&request);
            let backward = move |grad| [this.dispatch(&ExpertRequest { grad_outputs: to_host(grad), ..request })];
            (output, backward)
        })
    }

    /// Answers the other ranks under `adapters` during `work`, and afterwards until they have finished too.
    pub fn serve_during<T>(&self, adapters: &ActiveAdapters<B>, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.set_adapters(adapters.clone());
        let result = work()?;
        let no_requests = vec![Vec::new(); self.group.size];
        while self.round(no_requests.clone()).is_some() {}
        self.set_adapters(ActiveAdapters::default());
        Ok(result)
    }

    fn set_adapters(&self, adapters: ActiveAdapters<B>) {
        *self.adapters.lock().unwrap_or_else(PoisonError::into_inner) = Arc::new(adapters);
    }

    /// Sends each row of `request` to the rank of its expert. Returns the results, `[rows, hidden_size]`, in order.
    fn dispatch(&self, request: &ExpertRequest) -> Tensor<B, 2> {
        let mut rows_by_rank = vec![Vec::new(); self.group.size];
        for (row, &expert) in request.expert_ids.iter().enumerate() {
            rows_by_rank[self.group.shard_owner(expert as usize, self.num_experts)].push(row);
        }
        let messages = rows_by_rank.iter().map(|rows| request.select(rows, self.hidden_size).encode()).collect();
        let responses = self.round(messages).expect("this rank has sent a request, so the round takes place");

        let mut results = vec![0.0; request.inputs.len()];
        for (rows, response) in rows_by_rank.iter().zip(&responses) {
            scatter_rows(&mut results, rows, response, self.hidden_size);
        }
        from_host(results, self.hidden_size, &self.device)
    }

    /// Sends a message to each rank and answers theirs. Returns each rank's response, or `None` if all have finished.
    fn round(&self, messages: Vec<Vec<u32>>) -> Option<Vec<Vec<f32>>> {
        let requests: Vec<Option<ExpertRequest>> = self
            .group
            .all_to_all(messages)
            .iter()
            .map(|words| ExpertRequest::decode(words, self.hidden_size))
            .collect();
        if requests.iter().all(Option::is_none) {
            return None;
        }
        let responses = requests.iter().map(|request| match request {
            Some(request) => self.respond(request),
            None => Vec::new(),
        });
        Some(self.group.all_to_all(responses.collect()))
    }

    /// Returns the outputs of this rank's experts. For a request of a backward pass, it returns the gradients of their
    /// inputs instead, and accumulates the gradients of the adapter.
    ///
    /// The backward functions are called by hand, since this runs within a backward pass, in which Burn cannot begin
    /// another.
    fn respond(&self, request: &ExpertRequest) -> Vec<f32> {
        let active = if request.is_base {
            Arc::default()
        } else {
            Arc::clone(&self.adapters.lock().unwrap_or_else(PoisonError::into_inner))
        };
        let mut rows_by_expert = BTreeMap::<usize, Vec<usize>>::new();
        for (row, &expert) in request.expert_ids.iter().enumerate() {
            rows_by_expert.entry(expert as usize).or_default().push(row);
        }

        let mut response = vec![0.0; request.inputs.len()];
        for (expert, rows) in rows_by_expert {
            let ExpertRequest { dropout_keys, inputs, grad_outputs, .. } = request.select(&rows, self.hidden_size);
            let ids = RowAdapterIds { adapter_ids: vec![0; rows.len()], dropout_keys: dropout_keys.into() };
            let adapters = RowAdapters { active: &*active, ids };
            let x = from_host::<B>(inputs, self.hidden_size, &self.device);

            let (output, backward) = self.local_experts[&request.layer][&expert].forward_with_backward(x, &adapters);
            let result = if grad_outputs.is_empty() {
                output
            } else {
                let [grad_x] = backward(from_host(grad_outputs, self.hidden_size, &self.device));
                grad_x
            };
            scatter_rows(&mut response, &rows, &to_host(result), self.hidden_size);
        }
        response
    }
}

/// Rows on their way to experts.
struct ExpertRequest {
    layer: usize,
    /// Whether the experts are to run without the adapter, as they do for a reference model.
    is_base: bool,
    /// The expert of each row.
    expert_ids: Vec<u32>,
    /// The key of each row's dropout mask.
    dropout_keys: Vec<u64>,
    /// `[rows, hidden_size]`.
    inputs: Vec<f32>,
    /// `[rows, hidden_size]` in a backward pass, and empty in a forward pass.
    grad_outputs: Vec<f32>,
}

impl ExpertRequest {
    /// Returns the request for these `rows` alone.
    fn select(&self, rows: &[usize], hidden_size: usize) -> Self {
        let is_backward = !self.grad_outputs.is_empty();
        Self {
            layer: self.layer,
            is_base: self.is_base,
            expert_ids: gather_rows(&self.expert_ids, rows, 1),
            dropout_keys: gather_rows(&self.dropout_keys, rows, 1),
            inputs: gather_rows(&self.inputs, rows, hidden_size),
            grad_outputs: if is_backward { gather_rows(&self.grad_outputs, rows, hidden_size) } else { Vec::new() },
        }
    }

    /// Returns the message that carries this request: a header of three words, and then the lists one after another.
    fn encode(&self) -> Vec<u32> {
        let header = [self.layer as u32, self.is_base.into(), self.expert_ids.len() as u32];
        let sections: [&[u32]; 5] = [
            &header,
            &self.expert_ids,
            cast_slice(&self.dropout_keys),
            cast_slice(&self.inputs),
            cast_slice(&self.grad_outputs),
        ];
        sections.concat()
    }

    /// Reads a message, or returns `None` for the empty message of a rank that has finished.
    fn decode(words: &[u32], hidden_size: usize) -> Option<Self> {
        const WORDS_PER_KEY: usize = size_of::<u64>() / size_of::<u32>();
        let (&[layer, is_base, num_rows], rest) = words.split_first_chunk()?;
        let num_rows = num_rows as usize;
        let (expert_ids, rest) = rest.split_at_checked(num_rows)?;
        let (dropout_keys, rest) = rest.split_at_checked(num_rows * WORDS_PER_KEY)?;
        let (inputs, grad_outputs) = rest.split_at_checked(num_rows * hidden_size)?;
        Some(Self {
            layer: layer as usize,
            is_base: is_base != 0,
            expert_ids: expert_ids.to_vec(),
            dropout_keys: pod_collect_to_vec(dropout_keys),
            inputs: pod_collect_to_vec(inputs),
            grad_outputs: pod_collect_to_vec(grad_outputs),
        })
    }
}

/// Returns these `rows` of a row-major matrix that is `width` wide.
fn gather_rows<V: Copy>(matrix: &[V], rows: &[usize], width: usize) -> Vec<V> {
    let mut gathered = Vec::with_capacity(rows.len() * width);
    for row in rows {
        gathered.extend_from_slice(&matrix[row * width..][..width]);
    }
    gathered
}

/// Copies the rows of `values` to these `rows` of a row-major matrix that is `width` wide.
fn scatter_rows(matrix: &mut [f32], rows: &[usize], values: &[f32], width: usize) {
    for (row, values) in rows.iter().zip(values.chunks(width)) {
        matrix[row * width..][..width].copy_from_slice(values);
    }
}
