//! The variable names in the variational analyses of ARM, the Atmospheric Radiation Measurement programme.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ArmNaming {
    Current,
    /// The names in the campaigns of the 1990s.
    Legacy,
}

impl ArmNaming {
    pub const ALL: [Self; 2] = [Self::Current, Self::Legacy];

    /// Returns the variables whose sum is `key` of the mapping. It is empty if ARM has none.
    pub fn variables(self, key: &str) -> &'static [&'static str] {
        match (key, self) {
            ("time", _) => &["time_offset"],
            ("pressure", _) => &["lev"],
            ("surface_pressure", Self::Current) => &["p_srf_aver"],
            ("surface_pressure", Self::Legacy) => &["Area_Mean_Ps"],
            ("s", _) => &["s"],
            ("q", Self::Current) => &["q"],
            ("q", Self::Legacy) => &["H2O_Mixing_Ratio"],
            ("s_advection", Self::Current) => &["s_adv_h", "s_adv_v"],
            ("s_advection", Self::Legacy) => &["Horizontal_s_Advec", "Vertical_s_Advec"],
            ("q_advection", Self::Current) => &["q_adv_h", "q_adv_v"],
            ("q_advection", Self::Legacy) => &["Horizontal_q_Advec", "Vertical_q_Advec"],
            ("sensible", _) => &["SH"],
            ("latent", _) => &["LH"],
            ("insolation", Self::Current) => &["sw_dn_toa"],
            ("insolation", Self::Legacy) => &["TOA_Ins"],
            ("rain", Self::Current) => &["prec_srf"],
            ("rain", Self::Legacy) => &["Prec"],
            _ => &[],
        }
    }
}
