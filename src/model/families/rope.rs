//! The rotary settings of a config, in the spellings of both `transformers` 4 and 5.

use serde_json::json;

use super::fields::Fields;
use crate::model::rope::{Rope, Scaling};
use crate::util::error::Result;

/// Returns the embedding and the context that it allows, given the config's own `positions` and the family's `theta`. A
/// family that turns only a share of each head gives its `partial` one.
pub fn read(
    config: &mut Fields,
    head_width: usize,
    positions: usize,
    mut theta: f64,
    partial: Option<f64>,
) -> Result<(Rope, usize)> {
    config.only("rope_interleaved", &[json!(false)])?;
    let (mut share, mut sharpening) = (partial.unwrap_or(1.0), 1.0);
    let outer_original = config.positive("original_max_position_embeddings")?;
    // Where a user has added the older field to a newer config, `transformers` follows the older.
    let (mut older, mut newer) = (config.nested("rope_scaling")?, config.nested("rope_parameters")?);
    for rope in [Some(&mut *config), newer.as_mut(), older.as_mut()].into_iter().flatten() {
        theta = rope.positive("rope_theta")?.unwrap_or(theta);
        match partial {
            Some(_) => share = rope.positive("partial_rotary_factor")?.unwrap_or(share),
            None => rope.only("partial_rotary_factor", &[json!(1)])?,
        }
    }
    let turned = (head_width as f64 * share) as usize;
    let is_sound = (1..=head_width).contains(&turned) && turned.is_multiple_of(2);
    config.ensure("rotary_pct", is_sound, "a share of a head that is an even number of its components")?;
    let Some(mut rope) = older.or(newer) else {
        return Ok((Rope::new(theta, turned, Scaling::None), positions));
    };

    let (kind, older_kind) = (rope.take::<String>("rope_type")?, rope.take::<String>("type")?);
    let kind_field = if kind.is_some() { "rope_type" } else { "type" };
    let inner_original = rope.positive("original_max_position_embeddings")?;
    let original = outer_original.or(inner_original).unwrap_or(positions as f64);
    let (scaling, context) = match kind.or(older_kind).as_deref().unwrap_or("default") {
        "default" => (Scaling::None, 0.0),
        "linear" => {
            let factor = rope.required("factor", Fields::positive)?;
            (Scaling::Linear { factor }, factor * original)
        }
        "llama3" => {
            let factor = rope.required("factor", Fields::positive)?;
            let low_turns = rope.required("low_freq_factor", Fields::positive)?;
            let high_turns = rope.required("high_freq_factor", Fields::positive)?;
            rope.ensure("high_freq_factor", high_turns > low_turns, "above `low_freq_factor`")?;
            (Scaling::Llama3 { factor, original, low_turns, high_turns }, 0.0)
        }
        "yarn" => {
            let factor = rope.positive("factor")?.unwrap_or(positions as f64 / original);
            let growth = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
            let on_all = rope.take::<f64>("mscale_all_dim")?;
            sharpening = growth(on_all.unwrap_or(0.0)).powi(2) as f32;
            let implied = match (rope.take::<f64>("mscale")?, on_all) {
                (Some(rotary), Some(all)) if rotary != 0.0 && all != 0.0 => growth(rotary) / growth(all),
                _ => growth(1.0),
            };
            let scaling = Scaling::Yarn {
                factor,
                original,
                low_turns: rope.positive("beta_slow")?.unwrap_or(1.0),
                high_turns: rope.positive("beta_fast")?.unwrap_or(32.0),
                truncate: rope.take("truncate")?.unwrap_or(true),
                amplitude: rope.positive("attention_factor")?.unwrap_or(implied),
            };
            (scaling, factor * original)
        }
        other => {
            let remedy = "use a model with no RoPE scaling, or with linear, llama3 or yarn";
            return Err(rope.refuse(kind_field, format!("the scaling {other:?} is not supported"), remedy));
        }
    };
    rope.finish(|_| false)?;
    let mut rope = Rope::new(theta, turned, scaling);
    rope.sharpening = sharpening;
    Ok((rope, positions.max(context as usize)))
}
