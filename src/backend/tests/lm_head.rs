//! What the LM head reports of a target token, against values that are worked out by hand.

use burn_flex::Flex;
use burn_ndarray::NdArray;

use super::helpers::assert_close;
use crate::backend::lm_head::ChunkedLmHead;
use crate::backend::{HostMatrix, Param, TransformerOps, WeightDtype, from_host, to_host};

#[test]
fn constrained_log_probs_are_normalised_over_the_allowed_tokens() {
    let device = Default::default();
    // At a temperature of 0.5, the allowed tokens 0 and 3 have the odds 1² to 3².
    let logits = [1.0f32, 2.0, 50.0, 3.0].map(f32::ln).to_vec();
    let head = ChunkedLmHead::<Flex> {
        softcap: None,
        weight: Param::frozen(Flex::pack_weight(HostMatrix::from_f32(logits, 1), WeightDtype::F32, &device)),
        bias: None,
        temperature: 0.5,
        targets: vec![3],
        allowed: Some(vec![[0, 3].into()]),
        reference: None,
        with_entropy: true,
        chunk_rows: 1,
    };
    let stats = head.token_stats(from_host(vec![1.0], 1, &device));
    assert_eq!(to_host(stats.is_argmax), [1.0]);

    let found = [to_host(stats.log_probs), to_host(stats.entropy.unwrap())].concat();
    let log_prob = 0.9f32.ln();
    let entropy = -0.9 * 0.9f32.ln() - 0.1 * 0.1f32.ln();
    assert_close(&found, &[log_prob, entropy], 1e-6, "the log-probability and the entropy");
}

#[test]
fn only_the_first_of_tied_logits_is_the_argmax() {
    fn is_argmax_by_target<B: TransformerOps>() -> Vec<f32> {
        let logits = from_host([0.0, 1.0, 1.0].repeat(3), 3, &Default::default());
        to_host(B::token_log_probs(logits, &[0, 1, 2]).is_argmax)
    }
    assert_eq!(is_argmax_by_target::<Flex>(), [0.0, 1.0, 0.0]);
    assert_eq!(is_argmax_by_target::<NdArray>(), [0.0, 1.0, 0.0]);
}
