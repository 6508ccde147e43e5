//! Closes a record's heat and water budgets, to catch forcing and fluxes whose sign or scale is wrong.
//!
//! Over a day, and with every term integrated over the column and expressed as mm/day of rain,
//!
//! ```text
//! water:  storage = advection + evaporation - rain
//! heat:   storage = advection + sensible heat + rain + radiation
//! ```
//!
//! A record need not hold the radiation, so the heat budget counts as closed if it implies a plausible one. A record
//! without observed rain takes it from the water budget, where it must not be negative.

use std::ops::RangeInclusive;
use std::path::Path;

use super::record::Record;
use super::series::{MeanForcing, WindowStart};
use crate::physics::constants::{GRAMS_PER_KG, HEAT_CAPACITY, LATENT_HEAT, SECONDS_PER_DAY};
use crate::physics::statistics::{Covariance, mean};
use crate::physics::variables::{Flux, Variable};
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

/// The rain whose latent heat is 1 W/m², in mm/day.
const RAIN_PER_WATT: f64 = SECONDS_PER_DAY / LATENT_HEAT;
/// The daily mean radiative heating that a column can have, in W/m².
const RADIATION: RangeInclusive<f64> = -200.0..=30.0;
/// A shorter record tells nothing.
const MIN_DAYS_TO_CHECK: f64 = 2.0;
/// What a shorter record tells is only warned of.
const MIN_DAYS_TO_STOP: f64 = 5.0;
/// Beyond this many, the periods are thinned out evenly.
const MAX_PERIODS: usize = 2000;
/// The residual that good analyses stay below, in mm/day.
const TOLERATED_RESIDUAL: f64 = 2.0;
/// A residual above this is warned of even if no correction is found, in mm/day.
const DOUBTFUL_RESIDUAL: f64 = 5.0;
/// No error of observation explains a residual above this, in mm/day.
const GROSS_RESIDUAL: f64 = 20.0;
/// The factors that mistaken units give: latent heat for g/kg, tenths, hours for days, mm/day for W/m², minutes for
/// seconds, hundredths, grams for kilograms, and hours or days for seconds.
const USUAL_FACTORS: [f64; 9] = [2.5, 10.0, 24.0, 28.94, 60.0, 100.0, 1000.0, 3600.0, 86_400.0];

/// A term of the budgets that a mapping can get wrong.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Term {
    HeatAdvection,
    WaterAdvection,
    Sensible,
    Latent,
    Rain,
}

impl Term {
    const BOTH_ADVECTIONS: &[Self] = &[Self::HeatAdvection, Self::WaterAdvection];
    /// The terms that are tried with one factor: each alone, and those that usually share a convention.
    const GROUPS: [&[Self]; 7] = [
        &[Self::HeatAdvection],
        &[Self::WaterAdvection],
        &[Self::Sensible],
        &[Self::Latent],
        &[Self::Rain],
        Self::BOTH_ADVECTIONS,
        &[Self::Sensible, Self::Latent],
    ];

    fn key(self) -> &'static str {
        match self {
            Self::HeatAdvection => "s_advection",
            Self::WaterAdvection => "q_advection",
            Self::Sensible => "sensible",
            Self::Latent => "latent",
            Self::Rain => "rain",
        }
    }
}

/// A factor on some terms.
#[derive(Debug, Clone, Copy)]
struct Correction {
    terms: &'static [Term],
    factor: f64,
}

impl Correction {
    const NONE: Self = Self { terms: &[], factor: 1.0 };

    fn candidates() -> Vec<Self> {
        let mut factors = vec![-1.0];
        for factor in USUAL_FACTORS {
            factors.extend([factor, factor.recip(), -factor, -factor.recip()]);
        }
        Term::GROUPS.into_iter().flat_map(|terms| factors.iter().map(move |&factor| Self { terms, factor })).collect()
    }

    fn factor_on(self, term: Term) -> f64 {
        if self.terms.contains(&term) { self.factor } else { 1.0 }
    }

    fn keys(self) -> String {
        let keys: Vec<String> = self.terms.iter().map(|term| format!("`{}`", term.key())).collect();
        keys.join(" and ")
    }

    /// Returns what is wrong, and what the mapping needs for it.
    fn describe(self) -> (&'static str, String) {
        let size = self.factor.abs();
        let scale = if size < 1.0 {
            format!("`scale = {size:.4e}`, which is 1/{}", size.recip() as f32)
        } else {
            format!("`scale = {size}`")
        };
        if self.factor == -1.0 {
            ("sign", REVERSED_SIGN.to_owned())
        } else if self.factor > 0.0 {
            ("scale", scale)
        } else {
            ("sign and scale", format!("{REVERSED_SIGN} and {scale}"))
        }
    }
}

const REVERSED_SIGN: &str = "the other `sign` (1 or -1)";

/// The column's budgets, averaged over about a day. Every term is in mm/day.
struct Period {
    days: f64,
    heat_storage: f64,
    heat_advection: f64,
    sensible: f64,
    water_storage: f64,
    water_advection: f64,
    evaporation: f64,
    rain: Option<f64>,
}

impl Period {
    fn new(record: &Record, steps: &[WindowStart]) -> Self {
        let grid = &record.grid;
        let days = steps.len() as f64 * record.dt_days();
        let MeanForcing { advection, surface: fluxes } = MeanForcing::new(steps);
        let first = steps[0].state();
        let last = steps[0].after(steps.len()).state();
        let storage: Vec<f64> = first.iter().zip(last).map(|(first, last)| f64::from(last - first) / days).collect();
        let integral = |tendency: &[f64], variable: Variable| {
            grid.integral(tendency[variable.range(grid.num_levels())].iter().copied())
        };
        let rain: Option<Vec<f64>> = steps.iter().map(|step| step.observed_rain()).collect();
        Self {
            days,
            heat_storage: integral(&storage, Variable::S) * HEAT_CAPACITY / LATENT_HEAT,
            heat_advection: integral(&advection, Variable::S) * HEAT_CAPACITY / LATENT_HEAT,
            sensible: fluxes[Flux::Sensible.index()] * RAIN_PER_WATT,
            water_storage: integral(&storage, Variable::Q) / GRAMS_PER_KG,
            water_advection: integral(&advection, Variable::Q) / GRAMS_PER_KG,
            evaporation: fluxes[Flux::Latent.index()] * RAIN_PER_WATT,
            rain: rain.map(|rain| mean(&rain)),
        }
    }

    /// Returns by how much the two budgets together fail to close after `correction`.
    fn residual(&self, correction: Correction) -> f64 {
        let factor = |term| correction.factor_on(term);
        let supply = factor(Term::WaterAdvection) * self.water_advection + factor(Term::Latent) * self.evaporation;
        let implied_rain = supply - self.water_storage;
        let rain = match self.rain {
            Some(observed) => factor(Term::Rain) * observed,
            None => implied_rain.max(0.0),
        };
        let heating = factor(Term::HeatAdvection) * self.heat_advection + factor(Term::Sensible) * self.sensible + rain;
        let radiation = self.heat_storage - heating;
        let plausible = radiation.clamp(RADIATION.start() * RAIN_PER_WATT, RADIATION.end() * RAIN_PER_WATT);
        (implied_rain - rain).abs() + (radiation - plausible).abs()
    }
}

/// Returns an error if a sign or a scale in the `record` at `path` is likely to be wrong, and otherwise reports how well
/// its budgets close.
pub fn check_budgets(record: &Record, path: &Path, monitor: &dyn Monitor) -> Result<()> {
    let periods = daily_periods(record);
    let days: f64 = periods.iter().map(|period| period.days).sum();
    if let Some((flux, evidence)) = reversed_flux(record, days) {
        let problem = format!("the sign of `{}` is likely wrong: {evidence}", flux.name());
        return Err(Error::input(path.display(), problem, remedy(record, REVERSED_SIGN)));
    }
    let file = path.display();
    if days < MIN_DAYS_TO_CHECK {
        monitor.note(&format!("Budgets  {file}: not checked, since it has less than {MIN_DAYS_TO_CHECK} days"));
        return Ok(());
    }
    let residual_after =
        |correction| periods.iter().map(|period| period.days * period.residual(correction)).sum::<f64>() / days;
    let residual = residual_after(Correction::NONE);
    let Some(correction) = likely_correction(residual_after) else {
        if residual > DOUBTFUL_RESIDUAL {
            monitor.warning(&format!(
                "{file}: the column's heat and water budgets miss by {residual:.1} mm/day, and no single correction \
                 closes them. Check the units and the conventions of the advection and of the fluxes."
            ));
        } else {
            monitor.note(&format!("Budgets  {file}: heat and water close to within {residual:.1} mm/day"));
        }
        return Ok(());
    };
    let (fault, fix) = correction.describe();
    let problem = format!(
        "the {fault} of {} is likely wrong: the column's heat and water budgets miss by {residual:.1} mm/day, and by \
         {:.1} after that is corrected",
        correction.keys(),
        residual_after(correction)
    );
    let remedy = remedy(record, &fix);
    // The network does not learn from the rain.
    if correction.terms == [Term::Rain] || days < MIN_DAYS_TO_STOP {
        monitor.warning(&format!("{file}: {problem}; {remedy}."));
        return Ok(());
    }
    Err(Error::input(file, problem, remedy))
}

fn remedy(record: &Record, fix: &str) -> String {
    let action = match record.npz_window_steps {
        Some(_) => "correct the array, as a netCDF file's mapping would with",
        None => "in the mapping, give each of its variables",
    };
    format!(
        "{action} {fix}. If the data are right, set `data.check_budgets = false`, or give `prepare` --no-budget-check"
    )
}

/// Cuts each series into periods of a day. A series that is shorter is one period.
fn daily_periods(record: &Record) -> Vec<Period> {
    let steps_per_day = (record.dt_days().recip().round() as usize).max(1);
    let mut all: Vec<(WindowStart, usize)> = Vec::new();
    for series in &record.series {
        let length = steps_per_day.min(series.num_steps());
        all.extend((0..series.num_steps() / length).map(|day| (WindowStart { series, time: day * length }, length)));
    }
    let to_period = |&(start, length): &(WindowStart, usize)| {
        Period::new(record, &(0..length).map(|step| start.after(step)).collect::<Vec<_>>())
    };
    all.iter().step_by(all.len().div_ceil(MAX_PERIODS).max(1)).map(to_period).collect()
}

/// Returns the correction that closes the budgets best, among those for which the evidence is strong.
fn likely_correction(residual_after: impl Fn(Correction) -> f64) -> Option<Correction> {
    let given = residual_after(Correction::NONE);
    if given <= TOLERATED_RESIDUAL {
        return None;
    }
    let is_convincing = |&(candidate, corrected): &(Correction, f64)| {
        // Shrinking a term that is mere noise lowers the residual too. A true correction does better than leaving it out.
        let explains_the_rest = corrected < 0.7 * residual_after(Correction { factor: 0.0, ..candidate });
        let is_gross = given > GROSS_RESIDUAL && corrected < TOLERATED_RESIDUAL;
        // Without observed rain, a column with no advection at all closes its budgets too.
        let reverses_the_flow = candidate.factor == -1.0 && candidate.terms == Term::BOTH_ADVECTIONS;
        corrected < 0.5 * given && (explains_the_rest || is_gross || reverses_the_flow)
    };
    let scored = Correction::candidates().into_iter().map(|candidate| (candidate, residual_after(candidate)));
    let (best, _) = scored.filter(is_convincing).min_by(|(_, a), (_, b)| a.total_cmp(b))?;
    Some(best)
}

/// Returns a flux that points the wrong way, with the evidence. The budgets cannot show that for the insolation, nor for
/// a flux that is as small as the sensible heat over an ocean.
fn reversed_flux(record: &Record, days: f64) -> Option<(Flux, String)> {
    /// Dew and the errors of instruments do not reach this in the mean, in W/m².
    const MIN_MEAN_FLUX: f64 = -10.0;
    /// A surface that evaporates this much is seldom cooler than the air for days on end, in W/m².
    const STRONG_EVAPORATION: f64 = 40.0;

    let values = |flux: Flux| -> Vec<f64> { record.flux_values(flux).map(f64::from).collect() };
    for (flux, direction) in [(Flux::Latent, "upward"), (Flux::Insolation, "downward")] {
        let mean_flux = mean(&values(flux));
        if mean_flux < MIN_MEAN_FLUX {
            return Some((flux, format!("its mean is {mean_flux:.0} W/m2, and {direction} must be positive")));
        }
    }
    let sensible = values(Flux::Sensible);
    let latent = values(Flux::Latent);
    // The same turbulence carries both, so they rise and fall together.
    let is_opposed = Covariance::new(&sensible, &latent).correlation() < -0.2;
    let mean_sensible = mean(&sensible);
    if days >= MIN_DAYS_TO_STOP && mean_sensible < 0.0 && mean(&latent) > STRONG_EVAPORATION && is_opposed {
        let evidence = format!(
            "its mean is {mean_sensible:.0} W/m2 and it falls when the latent heat flux rises, but upward must be positive"
        );
        return Some((Flux::Sensible, evidence));
    }
    None
}
