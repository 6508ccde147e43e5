//! One layer of the decoder: attention, and then an MLP or a mixture of them.

use std::sync::{Arc, PoisonError};

use burn::tensor::Tensor;
use burn::tensor::activation::sigmoid;

use super::ModelConfig;
use super::architecture::Latent;
use super::decoder::{Pass, scaled};
use super::sparse::RouterConfig;
use crate::adapter::{ActiveAdapters, RowAdapterIds, TargetModule, WithBackward};
use crate::backend::{ExpertDispatch, MaybeAutodiff, Param, TransformerOps, index_tensor, ops, to_host};

/// That of the norms within latent attention, whatever the config says of the others.
const LATENT_EPSILON: f32 = 1e-6;

/// A tensor, with the name by which an overlay can replace it.
pub(super) struct Named<V>(pub String, pub V);

/// The matrices stand in the order that [`Architecture::projections`] gives.
pub(super) struct Block<B: TransformerOps> {
    /// Before the attention, and before the MLP.
    pub norms: [Norm<B>; 2],
    pub attention_norms: Vec<Norm<B>>,
    pub attention: Vec<Projection<B>>,
    /// What every token goes through: an ordinary MLP, a shared expert, or nothing.
    pub mlp: Vec<Projection<B>>,
    /// That of the experts, and any gate of the shared one.
    pub routers: Vec<Projection<B>>,
    pub experts: Arc<Experts<B>>,
}

/// The matrices of each expert. Those that other ranks hold have none.
pub(super) type Experts<B> = Vec<Vec<Projection<B>>>;

pub(super) type NamedMatrix<B> = Named<Param<B, <B as TransformerOps>::Weight>>;

/// LayerNorm if it has a bias, and else RMSNorm.
pub(super) struct Norm<B: TransformerOps> {
    pub gain: Named<Tensor<B, 2>>,
    pub bias: Option<Named<Tensor<B, 2>>>,
}

pub(super) struct Projection<B: TransformerOps> {
    pub site: TargetModule,
    pub weight: NamedMatrix<B>,
    pub bias: Option<Named<Tensor<B, 2>>>,
}

impl<B: TransformerOps> Projection<B> {
    /// Without the bias.
    pub fn product(&self, overlay: &ActiveAdapters<B>, x: Tensor<B, 2>, callers: &RowAdapterIds) -> WithBackward<B> {
        overlay.linear_with_backward(&self.site, overlay.matrix(&self.weight.0, &self.weight.1), x, callers)
    }
}

impl<B: TransformerOps> Pass<'_, B> {
    pub fn block_with<T: MaybeAutodiff<B>>(
        &self,
        layer: usize,
        mut x: Tensor<T, 2>,
        attend: impl FnOnce([Tensor<T, 2>; 3]) -> Tensor<T, 2>,
    ) -> Tensor<T, 2> {
        let (architecture, block) = (&self.decoder.config, &self.decoder.layers[&layer]);
        let (output, inputs) = block.attention.split_last().expect("attention has matrices");
        let mut attended =
            attend(self.queries_keys_values(inputs, &block.attention_norms, self.norm(x.clone(), &block.norms[0])));
        if let Some(Latent { value, .. }) = architecture.mla {
            attended = self.by_head(attended, |head| {
                head * architecture.heads.head_dim..head * architecture.heads.head_dim + value
            });
        }
        // After the last attention no row needs another, unless all count towards the balance.
        let (is_last, wanted) = (layer + 1 == architecture.num_layers(), |x: Tensor<T, 2>| {
            x.clone().select(0, index_tensor(&self.wanted, &x.device()))
        });
        let narrows = is_last && self.balance.is_none();
        if narrows {
            (x, attended) = (wanted(x), wanted(attended));
        }
        let (callers, residual) = (&self.callers[usize::from(narrows)], architecture.multipliers.residual);
        let sum = scaled(self.project(attended, output, callers), residual) + x.clone();
        let input = self.norm(if architecture.parallel_residual { x } else { sum.clone() }, &block.norms[1]);
        let added = match architecture.moe_at(layer) {
            Some(sparse) => self.mixture(layer, sparse.router, input, callers),
            None => self.mlp(&block.mlp, input, callers),
        };
        let y = scaled(added, residual) + sum;
        if is_last && !narrows { wanted(y) } else { y }
    }

    fn mlp<T: MaybeAutodiff<B>>(
        &self,
        matrices: &[Projection<B>],
        x: Tensor<T, 2>,
        callers: &RowAdapterIds,
    ) -> Tensor<T, 2> {
        let widened = |index: usize| self.project(x.clone(), &matrices[index], callers);
        let inner = match self.decoder.config.activation {
            Some(activation) => ops::activation::<B, T>(widened(0), activation),
            None => ops::swiglu::<B, T>(widened(0), widened(1)),
        };
        self.project(inner, &matrices[matrices.len() - 1], callers)
    }

    /// Each expert multiplies all its rows at once.
    fn mixture<T: MaybeAutodiff<B>>(
        &self,
        layer: usize,
        router: RouterConfig,
        x: Tensor<T, 2>,
        callers: &RowAdapterIds,
    ) -> Tensor<T, 2> {
        let (block, exchange) = (&self.decoder.layers[&layer], &self.decoder.exchange);
        let logits = self.project(x.clone(), &block.routers[0], callers);
        let (routes, balance) = (router.route(to_host(logits.clone())), self.balance.clone());
        self.routes.iter().for_each(|sender| drop(sender.send(routes.clone())));
        // Rows that travel go as one group, which the exchange sorts.
        let (ids, mut choices) = (Vec::from_iter(routes.choices.iter().map(|&(id, _)| id)), routes.choices.clone());
        choices.iter_mut().filter(|_| exchange.is_some()).for_each(|(group, _)| *group = 0);
        let grouping = ExpertDispatch::new(&choices, router.top_k, router.num_experts);
        let expert = |id: usize, rows: &[u32], x| match exchange {
            Some(exchange) => exchange.visit(layer, self.overlay.is_base, ids.clone(), &callers.select(rows), x),
            None => self.mlp(&block.experts[id], x, &callers.select(rows)),
        };
        let routed = grouping.apply::<B, T>([x.clone(), logits], expert, move |of_weights| {
            let mut of_logits = routes.of_logits(of_weights);
            if let Some(balance) = balance {
                let losses =
                    balance.sequences.iter().map(|rows| routes.balance(rows.clone(), balance.factor, &mut of_logits));
                *balance.sum.lock().unwrap_or_else(PoisonError::into_inner) += losses.sum::<f64>();
            }
            of_logits
        });
        if block.mlp.is_empty() {
            return routed;
        }
        let gate = block.routers.get(1).map(|gate| sigmoid(self.project(x.clone(), gate, callers)));
        routed + gate.into_iter().fold(self.mlp(&block.mlp, x, callers), |shared, gate| shared * gate)
    }

    fn queries_keys_values<T: MaybeAutodiff<B>>(
        &self,
        matrices: &[Projection<B>],
        norms: &[Norm<B>],
        x: Tensor<T, 2>,
    ) -> [Tensor<T, 2>; 3] {
        let ModelConfig { weight_names: design, heads, mla: latent, clip_qkv: clip, multipliers, .. } =
            &self.decoder.config;
        let project = |matrix| self.project(x.clone(), matrix, &self.callers[0]);
        let mut qkv = match (latent, matrices) {
            (Some(latent), _) => self.unfold(*latent, matrices, norms, x),
            (None, [fused]) => {
                let (rows, groups) = (x.dims()[0], if design.interleaves_heads { heads.num_heads } else { 1 });
                let width = heads.num_heads * heads.head_dim;
                let all = project(fused).reshape([rows * groups, 3 * width / groups]);
                [0, 1, 2]
                    .map(|part| all.clone().narrow(1, part * width / groups, width / groups).reshape([rows, width]))
            }
            (None, _) => [0, 1, 2]
                .map(|part| norms.get(part).into_iter().fold(project(&matrices[part]), |x, norm| self.norm(x, norm))),
        };
        if let Some(clip) = *clip {
            qkv = qkv.map(|x| x.clamp(-clip, clip));
        }
        let ([queries, keys, values], rotate) = (qkv, |x| {
            self.angles.iter().fold(x, |x, angles| ops::rope::<B, T>(x, heads.head_dim, &angles[0], &angles[1]))
        });
        [rotate(scaled(queries, multipliers.scores)), rotate(keys), values]
    }

    /// Latent attention as the ordinary kind. DeepSeek turns neighbouring components against each other, so each head is put
    /// in the order even, odd, plain, which changes no score. Values are filled up to that width with columns that are dropped later.
    fn unfold<T: MaybeAutodiff<B>>(
        &self,
        latent: Latent,
        matrices: &[Projection<B>],
        norms: &[Norm<B>],
        x: Tensor<T, 2>,
    ) -> [Tensor<T, 2>; 3] {
        let (Latent { rank, plain, rotary, value, .. }, project) =
            (latent, |x, at: usize| self.project(x, &matrices[at], &self.callers[0]));
        let widen = |x, norm: usize, at| project(self.norm_with(x, &norms[norm], LATENT_EPSILON), at);
        let (narrow, queries) = (project(x.clone(), 0), project(x, 2));
        let queries = latent.query_rank.into_iter().fold(queries, |queries, _| widen(queries, 1, 3));
        let both = Tensor::cat(vec![narrow.clone().narrow(1, rank, rotary), widen(narrow.narrow(1, 0, rank), 0, 1)], 1);
        let paired = |first: usize| (first..first + rotary).step_by(2).chain((first + 1..first + rotary).step_by(2));
        let [of_queries, of_both] = [(0, plain + rotary), (rotary, plain + value)]
            .map(|(first, width)| move |head: usize| first + head * width);
        [
            self.by_head(queries, |head| {
                paired(of_queries(head) + plain).chain(of_queries(head)..of_queries(head) + plain)
            }),
            self.by_head(both.clone(), |head| paired(0).chain(of_both(head)..of_both(head) + plain)),
            self.by_head(both, |head| (of_both(head) + plain..of_both(head + 1)).cycle().take(plain + rotary)),
        ]
    }

    /// The `columns` of each head in turn.
    fn by_head<T: MaybeAutodiff<B>, I: Iterator<Item = usize>>(
        &self,
        x: Tensor<T, 2>,
        columns: impl Fn(usize) -> I,
    ) -> Tensor<T, 2> {
        let all = (0..self.decoder.config.heads.num_heads).flat_map(columns).map(|column| column as u32);
        let all = index_tensor(&Vec::from_iter(all), &x.device());
        x.select(1, all)
    }

    pub fn norm<T: MaybeAutodiff<B>>(&self, x: Tensor<T, 2>, norm: &Norm<B>) -> Tensor<T, 2> {
        self.norm_with(x, norm, self.decoder.config.norm_eps)
    }

    fn norm_with<T: MaybeAutodiff<B>>(
        &self,
        x: Tensor<T, 2>,
        Norm { gain: Named(name, gain), bias }: &Norm<B>,
        epsilon: f32,
    ) -> Tensor<T, 2> {
        let x = if bias.is_some() { ops::subtract_mean::<B, T>(x) } else { x };
        self.shift(ops::rms_norm::<B, T>(x, &self.overlay.vector(name, gain), epsilon), bias)
    }

    fn shift<T: MaybeAutodiff<B>>(&self, x: Tensor<T, 2>, bias: &Option<Named<Tensor<B, 2>>>) -> Tensor<T, 2> {
        bias.iter().fold(x, |x, Named(name, bias)| ops::add_bias::<B, T>(x, &self.overlay.vector(name, bias)))
    }

    fn project<T: MaybeAutodiff<B>>(
        &self,
        x: Tensor<T, 2>,
        projection: &Projection<B>,
        callers: &RowAdapterIds,
    ) -> Tensor<T, 2> {
        self.overlay.custom_linear(&projection.site, x, |x| {
            self.shift(T::custom_op([x], |[x]| projection.product(self.overlay, x, callers)), &projection.bias)
        })
    }
}
