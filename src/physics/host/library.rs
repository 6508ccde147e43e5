//! The library behind `temper_physics.h`, which says what each function does and asks of its pointers.
#![allow(unsafe_code, reason = "the C interface")]

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind, set_hook};
use std::slice;
use std::sync::Once;

use rayon::{ThreadPool, ThreadPoolBuilder};
use temper::physics::{Columns, Model};

const COLUMNS_FASTEST: c_int = 1;
const TOP_FIRST: c_int = 2;

#[derive(Clone, Copy)]
enum Fault {
    Argument = 1,
    File,
    Levels,
    Value,
    Internal,
}

type Outcome<T = ()> = Result<T, (Fault, String)>;

thread_local! {
    static ERROR: RefCell<String> = const { RefCell::new(String::new()) };
    /// Makes the caller a pool of one. The host has shared out the cores already.
    static POOL: Option<ThreadPool> = ThreadPoolBuilder::new().num_threads(1).use_current_thread().build().ok();
}

fn status(work: impl FnOnce() -> Outcome) -> c_int {
    // The header promises that nothing is printed.
    static SILENCE: Once = Once::new();
    SILENCE.call_once(|| set_hook(Box::new(|_| ())));
    let outcome = catch_unwind(AssertUnwindSafe(|| POOL.with(|_| work())));
    match outcome.unwrap_or_else(|_| Err((Fault::Internal, "Temper has a fault; please report it".into()))) {
        Ok(()) => 0,
        Err((fault, message)) => {
            ERROR.set(message);
            fault as c_int
        }
    }
}

fn require(holds: bool, message: &str) -> Outcome {
    if holds { Ok(()) } else { Err((Fault::Argument, message.into())) }
}

/// The model, if it has `nlev` levels.
fn fitting(model: Option<&Model>, ncol: c_int, nlev: c_int) -> Outcome<&Model> {
    let model = model.ok_or((Fault::Argument, "no model is loaded".to_owned()))?;
    require(ncol >= 0 && nlev >= 0, "a count is negative, or the arrays do not have the same columns and levels")?;
    match model.pressure().len() {
        levels if levels == nlev as usize => Ok(model),
        levels => Err((Fault::Levels, format!("nlev is {nlev}, and the model has {levels} levels; check the layout"))),
    }
}

/// # Safety
/// `path` is null or ends with a 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn temper_physics_load(path: *const c_char, model: *mut *mut Model) -> c_int {
    status(|| {
        require(!path.is_null() && !model.is_null(), "a pointer is null")?;
        // SAFETY: it is not null, so the caller vouches for it.
        let path =
            unsafe { CStr::from_ptr(path) }.to_str().map_err(|_| (Fault::File, "the path is not UTF-8".into()))?;
        let loaded = Model::load(path).map_err(|error| (Fault::File, error.to_string()))?;
        // SAFETY: as above.
        unsafe { model.write(Box::into_raw(Box::new(loaded))) };
        Ok(())
    })
}

/// Takes back what [`temper_physics_load`] gave.
#[unsafe(no_mangle)]
pub extern "C" fn temper_physics_free(_: Option<Box<Model>>) {}

/// 0 without a model.
#[unsafe(no_mangle)]
pub extern "C" fn temper_physics_levels(model: Option<&Model>) -> c_int {
    model.map_or(0, |model| model.pressure().len() as c_int)
}

/// 0 without a model.
#[unsafe(no_mangle)]
pub extern "C" fn temper_physics_time_step(model: Option<&Model>) -> f64 {
    model.map_or(0.0, Model::time_step)
}

/// # Safety
/// Each array is null or has room for `nlev` values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn temper_physics_grid(
    model: Option<&Model>,
    nlev: c_int,
    pressure: *mut f64,
    layer_mass: *mut f64,
) -> c_int {
    status(|| {
        let model = fitting(model, 0, nlev)?;
        require(!pressure.is_null() && !layer_mass.is_null(), "a pointer is null")?;
        for (out, values) in [(pressure, model.pressure()), (layer_mass, model.layer_mass())] {
            // SAFETY: there are `nlev` values.
            unsafe { out.copy_from(values.as_ptr(), values.len()) };
        }
        Ok(())
    })
}

/// # Safety
/// Each array is null or as large as the header says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn temper_physics_tendencies(
    model: Option<&Model>,
    ncol: c_int,
    nlev: c_int,
    layout: c_int,
    dt: f64,
    s: *const f64,
    q: *const f64,
    sensible: *const f64,
    latent: *const f64,
    insolation: *const f64,
    ds_dt: *mut f64,
    dq_dt: *mut f64,
    rain: *mut f64,
) -> c_int {
    status(|| {
        let (model, columns, levels) = (fitting(model, ncol, nlev)?, ncol as usize, nlev as usize);
        require(layout & !(COLUMNS_FASTEST | TOP_FIRST) == 0, "the layout is not known")?;
        if columns == 0 {
            return Ok(());
        }
        require(
            [s, q, sensible, latent, insolation, ds_dt, dq_dt].iter().all(|array| !array.is_null()),
            "a pointer is null",
        )?;
        // Where the host keeps each value of a profile, in the model's order.
        let places = (0..columns * levels).map(|index| {
            let (column, level) = (index / levels, index % levels);
            let level = if layout & TOP_FIRST == 0 { level } else { levels - 1 - level };
            if layout & COLUMNS_FASTEST == 0 { column * levels + level } else { level * columns + column }
        });
        // SAFETY: every place is below `ncol * nlev`.
        let [s, q] = [s, q].map(|array| Vec::from_iter(places.clone().map(|place| unsafe { array.add(place).read() })));
        // SAFETY: these have a value for each column, and are let go before anything is written.
        let [sensible, latent, insolation] =
            [sensible, latent, insolation].map(|array| unsafe { slice::from_raw_parts(array, columns) });
        let found = model.tendencies(Columns::new(&s, &q, sensible, latent, insolation), dt);
        let found = found.map_err(|error| (Fault::Value, error.to_string()))?;
        for (array, values) in [(ds_dt, found.s), (dq_dt, found.q)] {
            // SAFETY: as for the profiles that were read.
            places.clone().zip(values).for_each(|(place, value)| unsafe { array.add(place).write(value) });
        }
        if !rain.is_null() {
            // SAFETY: it has room for a value of each column.
            unsafe { rain.copy_from(found.rain.as_ptr(), columns) };
        }
        Ok(())
    })
}

/// # Safety
/// `message` is null or has room for `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn temper_physics_error(message: *mut c_char, size: c_int) -> c_int {
    ERROR.with_borrow(|error| {
        if !message.is_null() && size > 0 {
            let fitted = [&error.as_bytes()[..error.floor_char_boundary(size as usize - 1)], &[0]].concat();
            // SAFETY: these are at most `size` bytes.
            unsafe { message.copy_from(fitted.as_ptr().cast(), fitted.len()) };
        }
        error.len() as c_int
    })
}
