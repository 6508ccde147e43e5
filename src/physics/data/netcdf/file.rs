//! Finds the variables that the keys of `data.variables` stand for, with their units, signs and scales.

use std::path::Path;
use std::sync::Arc;

use netcdf_reader::{FileStorage, NcFile, NcVariable};

use super::cf;
use super::naming::{Naming, known_excess};
use super::variable::{Dimension, NetcdfVariable, StoredVariable, call_reader};
use crate::physics::config::{MappingKey, Term, VariableMapping};
use crate::physics::units::{Conversion, Quantity};
use crate::util::error::{Error, Result, did_you_mean, excerpt};
use crate::util::limits::{self, MAX_VARIABLE_VALUES};
use crate::util::monitor::Monitor;

pub struct NetcdfFile<'a> {
    pub path: &'a Path,
    pub mapping: &'a VariableMapping,
    pub monitor: &'a dyn Monitor,
    file: NcFile,
    /// The published names that the file follows, if any.
    naming: Option<Naming>,
}

impl<'a> NetcdfFile<'a> {
    pub fn open(path: &'a Path, mapping: &'a VariableMapping, monitor: &'a dyn Monitor) -> Result<Self> {
        // A file that was mapped into memory would stay resident beside the record.
        let file = call_reader(path.display(), || NcFile::from_storage(Arc::new(FileStorage::open(path)?)))?;
        let naming = Naming::ALL.into_iter().find(|naming| has_all(&file, naming.variables(MappingKey::SAdvection)));
        Ok(Self { path, mapping, monitor, file, naming })
    }

    pub fn headers(&self) -> &[NcVariable] {
        self.file.variables().unwrap_or_default()
    }

    /// Returns the variables that `key` is mapped to, or else those that the file has under a known name, under the
    /// key's own name, or alone under its `standard_name`.
    pub fn terms(&self, key: MappingKey) -> Vec<Term> {
        if let Some(terms) = self.mapping.get(key) {
            return terms.to_vec();
        }
        let known_names = self.naming.map(|naming| naming.variables(key)).unwrap_or_default();
        if !known_names.is_empty() && has_all(&self.file, known_names) {
            return known_names.iter().map(|name| Term::named(name)).collect();
        }
        if has_all(&self.file, &[key.name()]) {
            return vec![Term::named(key.name())];
        }
        let standard: Vec<&NcVariable> =
            self.headers().iter().filter(|header| cf::has_standard_name_of(header, key)).collect();
        match standard[..] {
            [only] => vec![Term::named(only.name())],
            _ => Vec::new(),
        }
    }

    /// Returns the names of the variables whose units suit `key`. For a flux, those with levels are left out.
    pub fn candidates(&self, key: MappingKey) -> Vec<&str> {
        let profile_rank = self.headers().iter().map(|header| header.dimensions().len()).max().unwrap_or(0);
        let is_flux = matches!(key.quantity(), Quantity::Flux | Quantity::Rain);
        let is_suitable = |header: &&NcVariable| {
            let units = cf::text_attribute(header, "units").unwrap_or_default();
            let has_levels = header.dimensions().len() == profile_rank;
            key.quantity().conversion(&units).is_some() && !(is_flux && has_levels)
        };
        self.headers().iter().filter(is_suitable).map(NcVariable::name).collect()
    }

    /// Returns what `key` stands for, if the file has it. No value is read yet.
    pub fn optional(&self, key: MappingKey) -> Result<Option<NetcdfVariable<'_>>> {
        let mut sum: Option<NetcdfVariable> = None;
        for term in self.terms(key) {
            let variable = self.variable(key, &term)?;
            match &mut sum {
                None => sum = Some(variable),
                Some(sum) if sum.dims == variable.dims => sum.terms.extend(variable.terms),
                Some(sum) => return Err(variable.shape_error(&sum.dims)),
            }
        }
        Ok(sum)
    }

    /// Returns what `key` stands for, or an error if the file does not have it.
    pub fn required(&self, key: MappingKey) -> Result<NetcdfVariable<'_>> {
        self.optional(key)?.ok_or_else(|| self.missing_key_error(key))
    }

    pub fn missing_key_error(&self, key: MappingKey) -> Error {
        let name = key.name();
        let candidates = self.candidates(key);
        let suggestion = if candidates.is_empty() {
            format!("none states units such as {}", key.quantity().example_units())
        } else if name.len() > 1 && candidates.iter().any(|candidate| candidate.to_lowercase().contains(name)) {
            did_you_mean(name, &candidates)
        } else {
            format!("these have suitable units: {}", candidates.join(", "))
        };
        let help = format!("name one in the mapping, as `{name} = \"NAME\"`; {suggestion}");
        Error::input(self.path.display(), format!("no variable is known to hold `{name}`"), help)
    }

    fn variable(&self, key: MappingKey, term: &Term) -> Result<NetcdfVariable<'_>> {
        let name = &term.name;
        let location = format!("{}, variable `{name}`", self.path.display());
        let Ok(header) = self.file.variable(name) else {
            let names: Vec<&str> = self.headers().iter().map(NcVariable::name).collect();
            return Err(Error::input(location, "the file has no such variable", did_you_mean(name, &names)));
        };
        let mut conversion = unit_conversion(key, term, header, &location)?;
        conversion.factor *= self.sign(key, term, header, &location) * self.scale(term, &location);
        self.check_size(header, &location)?;

        let dims = header.dimensions().iter().map(|dim| Dimension { name: dim.name.clone(), size: dim.size as usize });
        let stored = StoredVariable {
            name: name.clone(),
            location,
            conversion,
            is_packed: cf::is_packed(header),
            further_fill_values: cf::further_fill_values(header, key),
        };
        Ok(NetcdfVariable { file: &self.file, dims: dims.collect(), terms: vec![stored] })
    }

    /// Returns the sign in the mapping, or else the one that the variable's attributes call for.
    fn sign(&self, key: MappingKey, term: &Term, header: &NcVariable, location: &str) -> f64 {
        if let Some(sign) = term.sign {
            return sign.into();
        }
        let has_negative_scale = term.scale.is_some_and(|scale| scale < 0.0);
        if has_negative_scale || !cf::is_reversed(header, key) {
            return 1.0;
        }
        self.monitor
            .note(&format!("Sign     {location}: reversed, since its attributes say that it points the other way"));
        -1.0
    }

    /// Returns the scale in the mapping, or else the one that corrects a known error in a published file.
    fn scale(&self, term: &Term, location: &str) -> f64 {
        if let Some(scale) = term.scale {
            return scale;
        }
        let title = self.file.global_attribute("title").ok().and_then(|title| title.value.as_string());
        let Some(excess) = known_excess(&title.unwrap_or_default(), &term.name) else { return 1.0 };
        self.monitor.note(&format!(
            "Scale    {location}: divided by {excess}, a known error of this file; `scale` in a mapping overrides that"
        ));
        excess.recip()
    }

    /// Returns an error if a variable is empty or, going by its header, too large to read.
    fn check_size(&self, header: &NcVariable, location: &str) -> Result<()> {
        let Ok(num_values @ 1..=MAX_VARIABLE_VALUES) = header.num_elements() else {
            let problem = format!("it is empty, or has more than {MAX_VARIABLE_VALUES} values");
            return Err(Error::input(location, problem, "use a file with some times and columns, but not so many"));
        };
        let file_bytes = self.path.metadata().map_or(0, |metadata| metadata.len());
        limits::check_decompressed(location, 4 * num_values, file_bytes)
    }
}

fn has_all(file: &NcFile, names: &[&str]) -> bool {
    names.iter().all(|name| file.variable(name).is_ok())
}

/// Returns the conversion from the units in the mapping, or else from those in the variable's `units` attribute.
fn unit_conversion(key: MappingKey, term: &Term, header: &NcVariable, location: &str) -> Result<Conversion> {
    let quantity = key.quantity();
    let key = key.name();
    let problem = match term.units.clone().or_else(|| cf::text_attribute(header, "units")) {
        None => "it has no units".to_owned(),
        Some(units) => match quantity.conversion(&units) {
            Some(conversion) => return Ok(conversion),
            None if is_accumulated(quantity, &units) => {
                let problem = format!("its units, {}, are those of an amount, and `{key}` is a rate", excerpt(&units));
                let help = format!(
                    "if each value is the amount of one hour, map it as \
                     `{key} = {{ name = \"{}\", units = \"{units}/hour\" }}`; for other periods, add a `scale`",
                    term.name
                );
                return Err(Error::input(location, problem, help));
            }
            None => format!("its units, {}, are not known as those of `{key}`", excerpt(&units)),
        },
    };
    let help = format!(
        "give them in the mapping, as `{key} = {{ name = \"{}\", units = \"...\" }}`; they may be {}",
        term.name,
        quantity.example_units()
    );
    Err(Error::input(location, problem, help))
}

/// Returns whether `units` are those of a flux or of rain that is added up over time, as in the reanalyses of ECMWF.
fn is_accumulated(quantity: Quantity, units: &str) -> bool {
    matches!(quantity, Quantity::Flux | Quantity::Rain) && quantity.conversion(&format!("{units}/hour")).is_some()
}
