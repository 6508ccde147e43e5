//! The RoPE settings of a config, in the spellings of both `transformers` 4 (`rope_scaling`) and 5 (`rope_parameters`).

use serde_json::json;

use super::hf_config::HfConfigReader;
use crate::model::rope::{Rope, RopeScaling};
use crate::util::error::Result;

/// A family's values for the fields that a config leaves out.
pub struct RopeDefaults {
    pub theta: f64,
    pub max_position_embeddings: usize,
    /// The fraction of each head that is rotated, or `None` for a family that can only rotate whole heads.
    pub partial_rotary_factor: Option<f64>,
}

/// Returns the rotary embedding, and the longest sequence that it allows.
pub fn read_rope(reader: &mut HfConfigReader, head_dim: usize, defaults: RopeDefaults) -> Result<(Rope, usize)> {
    let max_positions = reader.size("max_position_embeddings")?.unwrap_or(defaults.max_position_embeddings);
    reader.allow_only("rope_interleaved", &[json!(false)])?;
    let outer_original_max_positions = reader.positive("original_max_position_embeddings")?;
    let mut rope_scaling = reader.nested("rope_scaling")?;
    let mut rope_parameters = reader.nested("rope_parameters")?;

    // Later sections override earlier ones. Where a user has added the older `rope_scaling` to a config that has the
    // newer `rope_parameters`, `transformers` follows the older.
    let mut theta = defaults.theta;
    let mut rotary_fraction = defaults.partial_rotary_factor.unwrap_or(1.0);
    for section in [Some(&mut *reader), rope_parameters.as_mut(), rope_scaling.as_mut()].into_iter().flatten() {
        theta = section.positive("rope_theta")?.unwrap_or(theta);
        if defaults.partial_rotary_factor.is_some() {
            rotary_fraction = section.positive("partial_rotary_factor")?.unwrap_or(rotary_fraction);
        } else {
            section.allow_only("partial_rotary_factor", &[json!(1)])?;
        }
    }
    let rotary_dim = (head_dim as f64 * rotary_fraction) as usize;
    let is_valid = (1..=head_dim).contains(&rotary_dim) && rotary_dim.is_multiple_of(2);
    reader.ensure("partial_rotary_factor", is_valid, "a share of a head that is an even number of its components")?;

    let Some(mut section) = rope_scaling.or(rope_parameters) else {
        return Ok((Rope::new(theta, rotary_dim, RopeScaling::None), max_positions));
    };
    let rope_type = section.take::<String>("rope_type")?;
    let legacy_type = section.take::<String>("type")?;
    let type_field = if rope_type.is_some() { "rope_type" } else { "type" };
    let inner_original_max_positions = section.positive("original_max_position_embeddings")?;
    let original_max_positions =
        outer_original_max_positions.or(inner_original_max_positions).unwrap_or(max_positions as f64);

    let scaling = match rope_type.or(legacy_type).as_deref().unwrap_or("default") {
        "default" => RopeScaling::None,
        "linear" => RopeScaling::Linear { factor: section.required("factor", HfConfigReader::positive)? },
        "llama3" => read_llama3(&mut section, original_max_positions)?,
        "yarn" => read_yarn(&mut section, original_max_positions, max_positions)?,
        // Early Phi-3 models call it `su`.
        "longrope" | "su" => {
            let unscaled = Rope::new(theta, rotary_dim, RopeScaling::None);
            let rope = read_long_rope(&mut section, unscaled, original_max_positions, max_positions)?;
            section.deny_unknown_fields(|_| false)?;
            return Ok((rope, max_positions));
        }
        other => {
            let help = "use a model with no RoPE scaling, or with linear, llama3, yarn or longrope";
            return Err(section.error(type_field, format!("the scaling {other:?} is not supported"), help));
        }
    };
    section.deny_unknown_fields(|_| false)?;

    let max_positions = match scaling {
        RopeScaling::Linear { factor } | RopeScaling::Yarn { factor, .. } => {
            max_positions.max((factor * original_max_positions) as usize)
        }
        RopeScaling::None | RopeScaling::Llama3 { .. } => max_positions,
    };
    Ok((Rope::new(theta, rotary_dim, scaling), max_positions))
}

/// Reads `rope_parameters` that has a section for each type of layer. Returns the base frequency of the sliding layers,
/// if it states one, and leaves the section of the others for [`read_rope`].
pub fn read_sliding_rope_theta(reader: &mut HfConfigReader) -> Result<Option<f64>> {
    let Some(mut by_layer_type) = reader.nested("rope_parameters")? else { return Ok(None) };
    let mut theta = None;
    if let Some(mut sliding) = by_layer_type.nested("sliding_attention")? {
        sliding.allow_only("rope_type", &[json!("default")])?;
        theta = sliding.positive("rope_theta")?;
        sliding.deny_unknown_fields(|_| false)?;
    }
    match by_layer_type.nested("full_attention")? {
        Some(full) => {
            by_layer_type.deny_unknown_fields(|_| false)?;
            reader.set_nested("rope_parameters", full);
        }
        None => reader.set_nested("rope_parameters", by_layer_type),
    }
    Ok(theta)
}

fn read_long_rope(
    section: &mut HfConfigReader,
    unscaled: Rope,
    original_max_positions: f64,
    max_positions: usize,
) -> Result<Rope> {
    let num_pairs = unscaled.rotary_dim() / 2;
    let mut divisors = |field| -> Result<Vec<f32>> {
        let divisors: Vec<f32> = section.required(field, HfConfigReader::take)?;
        let is_valid = divisors.len() == num_pairs && divisors.iter().all(|&divisor| divisor > 0.0);
        section.ensure(field, is_valid, &format!("a list of {num_pairs} numbers above 0"))?;
        Ok(divisors)
    };
    let short_factor = divisors("short_factor")?;
    let long_factor = divisors("long_factor")?;
    let factor = section.positive("factor")?.unwrap_or(max_positions as f64 / original_max_positions);
    let default_attention_factor = (1.0 + factor.max(1.0).ln() / original_max_positions.ln()).sqrt();
    let attention_factor = section.positive("attention_factor")?.unwrap_or(default_attention_factor);
    Ok(unscaled.with_long_rope(&short_factor, &long_factor, original_max_positions as usize, attention_factor as f32))
}

fn read_llama3(section: &mut HfConfigReader, original_max_positions: f64) -> Result<RopeScaling> {
    let factor = section.required("factor", HfConfigReader::positive)?;
    let low_freq_factor = section.required("low_freq_factor", HfConfigReader::positive)?;
    let high_freq_factor = section.required("high_freq_factor", HfConfigReader::positive)?;
    section.ensure("high_freq_factor", high_freq_factor > low_freq_factor, "above `low_freq_factor`")?;
    Ok(RopeScaling::Llama3 { factor, original_max_positions, low_freq_factor, high_freq_factor })
}

fn read_yarn(section: &mut HfConfigReader, original_max_positions: f64, max_positions: usize) -> Result<RopeScaling> {
    let factor = section.positive("factor")?.unwrap_or(max_positions as f64 / original_max_positions);
    let get_mscale = |mscale: f64| 1.0 + 0.1 * mscale * factor.max(1.0).ln();
    let mscale_all_dim = section.take::<f64>("mscale_all_dim")?.unwrap_or(0.0);
    let mscale = section.take::<f64>("mscale")?.unwrap_or(0.0);
    let default_attention_factor = if mscale != 0.0 && mscale_all_dim != 0.0 {
        get_mscale(mscale) / get_mscale(mscale_all_dim)
    } else {
        get_mscale(1.0)
    };
    Ok(RopeScaling::Yarn {
        factor,
        original_max_positions,
        beta_slow: section.positive("beta_slow")?.unwrap_or(1.0),
        beta_fast: section.positive("beta_fast")?.unwrap_or(32.0),
        truncate: section.take("truncate")?.unwrap_or(true),
        attention_factor: section.positive("attention_factor")?.unwrap_or(default_attention_factor),
        softmax_scale_factor: get_mscale(mscale_all_dim).powi(2) as f32,
    })
}
