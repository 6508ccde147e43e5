//! What the CF conventions say a variable's attributes mean. The netCDF library applies packing and declared fill values.

use netcdf_reader::{NcType, NcVariable};

use crate::physics::config::MappingKey;

pub fn text_attribute(variable: &NcVariable, name: &str) -> Option<String> {
    let text = variable.attribute(name)?.value.as_string()?;
    Some(text.trim_matches([' ', '\0']).to_owned())
}

/// Returns whether the variable's `standard_name` says that it holds `key`.
pub fn has_standard_name_of(variable: &NcVariable, key: MappingKey) -> bool {
    let names: &[&str] = match key {
        MappingKey::Time => &["time"],
        MappingKey::Pressure => &["air_pressure"],
        MappingKey::SurfacePressure => &["surface_air_pressure"],
        MappingKey::LayerMass => &["atmosphere_mass_of_air_per_unit_area"],
        MappingKey::Temperature => &["air_temperature"],
        MappingKey::Q => &["specific_humidity", "humidity_mixing_ratio"],
        MappingKey::QAdvection => &["tendency_of_specific_humidity_due_to_advection"],
        MappingKey::Sensible => &["surface_upward_sensible_heat_flux", "surface_downward_sensible_heat_flux"],
        MappingKey::Latent => &["surface_upward_latent_heat_flux", "surface_downward_latent_heat_flux"],
        MappingKey::Insolation => &["toa_incoming_shortwave_flux"],
        MappingKey::Rain => &["precipitation_flux", "lwe_precipitation_rate"],
        // The advection of temperature has a name, but that does not tell whether it includes the adiabatic term.
        MappingKey::S | MappingKey::SAdvection => &[],
    };
    text_attribute(variable, "standard_name").is_some_and(|name| names.contains(&name.as_str()))
}

/// Returns whether a flux counts the opposite direction as positive than Temper does for `key`. The attribute `positive`
/// decides, or else the `standard_name`.
pub fn is_reversed(variable: &NcVariable, key: MappingKey) -> bool {
    let opposite = match key {
        MappingKey::Sensible | MappingKey::Latent => "down",
        MappingKey::Insolation | MappingKey::Rain => "up",
        _ => return false,
    };
    let positive = text_attribute(variable, "positive").unwrap_or_default().to_lowercase();
    if positive.starts_with("up") || positive.starts_with("down") {
        return positive.starts_with(opposite);
    }
    text_attribute(variable, "standard_name").is_some_and(|name| name.contains(&format!("_{opposite}ward_")))
}

/// Returns whether the stored values are scaled or offset.
pub fn is_packed(variable: &NcVariable) -> bool {
    ["scale_factor", "add_offset"].into_iter().any(|name| variable.attribute(name).is_some())
}

/// Returns the stored values that are missing, beside those that the netCDF library masks.
pub fn further_fill_values(variable: &NcVariable, key: MappingKey) -> Vec<f64> {
    /// What observers write for a missing value, often without declaring it.
    const CUSTOMARY: [f64; 6] = [-999.0, -999.9, -999.99, -9999.0, -9999.9, -99_999.0];

    // Older files of ARM declare theirs as text.
    let declared_as_text = text_attribute(variable, "missing_value").and_then(|text| text.parse::<f64>().ok());
    let mut values = Vec::from_iter(declared_as_text);
    // Times and packed integers pass through every number.
    if key != MappingKey::Time && !is_packed(variable) {
        values.extend(CUSTOMARY);
    }
    if matches!(variable.dtype(), NcType::Float) {
        values = values.into_iter().map(|value| f64::from(value as f32)).collect();
    }
    values.extend(default_fill_value(variable));
    values
}

/// Returns the stored integer that marks what was never written, in a variable that declares no `_FillValue`.
///
/// Bytes have none, and that of floats is so large that it is taken for missing anyway.
fn default_fill_value(variable: &NcVariable) -> Option<f64> {
    if variable.attribute("_FillValue").is_some() {
        return None;
    }
    match variable.dtype() {
        NcType::Short => Some(-32_767.0),
        NcType::UShort => Some(65_535.0),
        NcType::Int => Some(-2_147_483_647.0),
        NcType::UInt => Some(4_294_967_295.0),
        NcType::Int64 => Some(-9_223_372_036_854_775_806_i64 as f64),
        NcType::UInt64 => Some(18_446_744_073_709_551_614_u64 as f64),
        _ => None,
    }
}
