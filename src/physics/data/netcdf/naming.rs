//! The variable names of published variational analyses, and the known errors in their files.

use crate::physics::config::MappingKey;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Naming {
    /// The names of ARM, the Atmospheric Radiation Measurement programme.
    Arm,
    /// ARM's names in the campaigns of the 1990s.
    LegacyArm,
    /// The names in the forcing files of SAM, the System for Atmospheric Modeling.
    Sam,
}

impl Naming {
    pub const ALL: [Self; 3] = [Self::Arm, Self::LegacyArm, Self::Sam];

    /// Returns the variables whose sum is `key`. It is empty if this naming has none.
    pub fn variables(self, key: MappingKey) -> &'static [&'static str] {
        match (key, self) {
            (MappingKey::Time, Self::Arm | Self::LegacyArm) => &["time_offset"],
            (MappingKey::Time, Self::Sam) => &["tsec"],
            (MappingKey::Pressure, _) => &["lev"],
            (MappingKey::SurfacePressure, Self::Arm) => &["p_srf_aver"],
            (MappingKey::SurfacePressure, Self::LegacyArm) => &["Area_Mean_Ps"],
            (MappingKey::SurfacePressure, Self::Sam) => &["AreaPs"],
            (MappingKey::S, _) => &["s"],
            (MappingKey::Q, Self::Arm | Self::Sam) => &["q"],
            (MappingKey::Q, Self::LegacyArm) => &["H2O_Mixing_Ratio"],
            (MappingKey::SAdvection, Self::Arm) => &["s_adv_h", "s_adv_v"],
            (MappingKey::SAdvection, Self::LegacyArm) => &["Horizontal_s_Advec", "Vertical_s_Advec"],
            (MappingKey::SAdvection, Self::Sam) => &["divs", "vertdivs"],
            (MappingKey::QAdvection, Self::Arm) => &["q_adv_h", "q_adv_v"],
            (MappingKey::QAdvection, Self::LegacyArm) => &["Horizontal_q_Advec", "Vertical_q_Advec"],
            (MappingKey::QAdvection, Self::Sam) => &["divq", "vertdivq"],
            (MappingKey::Sensible, Self::Arm | Self::LegacyArm) => &["SH"],
            (MappingKey::Sensible, Self::Sam) => &["shflx"],
            (MappingKey::Latent, Self::Arm | Self::LegacyArm) => &["LH"],
            (MappingKey::Latent, Self::Sam) => &["lhflx"],
            (MappingKey::Insolation, Self::Arm) => &["sw_dn_toa"],
            (MappingKey::Insolation, Self::LegacyArm) => &["TOA_Ins"],
            (MappingKey::Insolation, Self::Sam) => &["SWdn_100mb"],
            (MappingKey::Rain, Self::Arm) => &["prec_srf"],
            (MappingKey::Rain, Self::LegacyArm | Self::Sam) => &["Prec"],
            (MappingKey::LayerMass | MappingKey::Temperature, _) => &[],
        }
    }
}

/// Returns by what factor a variable is too large for the units that it states, in the published file with this `title`.
///
/// In the long TOGA COARE analysis, the column integral of the two advections of water is 24 times the file's own
/// `colH20Adv`.
pub fn known_excess(title: &str, variable: &str) -> Option<f64> {
    match (title, variable) {
        ("toga_coare_long.nc", "divq" | "vertdivq") => Some(24.0),
        _ => None,
    }
}
