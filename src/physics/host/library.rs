//! The library behind `temper_physics.h`, which says what each function does and asks of its pointers.
#![allow(unsafe_code, reason = "the C interface")]

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::slice;

use rayon::{ThreadPool, ThreadPoolBuilder};
use temper::physics::{Columns, Model};

/// The flags of the `layout` argument.
const COLUMNS_FASTEST: c_int = 1;
const TOP_FIRST: c_int = 2;

/// The status codes of the header.
#[derive(Clone, Copy)]
enum Status {
    Ok = 0,
    BadArgument = 1,
    BadFile = 2,
    BadLevels = 3,
    BadValue = 4,
    Internal = 5,
}

struct Error {
    status: Status,
    message: String,
}

impl Error {
    fn new(status: Status, message: impl Display) -> Self {
        Self { status, message: message.to_string() }
    }
}

thread_local! {
    static LAST_ERROR: RefCell<String> = const { RefCell::new(String::new()) };
    /// Makes the calling thread a pool of one, since the host has shared out the cores already.
    static POOL: Option<ThreadPool> = ThreadPoolBuilder::new().num_threads(1).use_current_thread().build().ok();
}

/// Runs `work` on the calling thread and returns its status code. A panic may not unwind into the host, so it becomes
/// an error. The panic hook belongs to the process, and is left as it is.
fn run_to_status(work: impl FnOnce() -> Result<(), Error>) -> c_int {
    let result = catch_unwind(AssertUnwindSafe(|| POOL.with(|_| work())))
        .unwrap_or_else(|_| Err(Error::new(Status::Internal, "Temper has a fault; please report it")));
    match result {
        Ok(()) => Status::Ok as c_int,
        Err(error) => {
            LAST_ERROR.set(error.message);
            error.status as c_int
        }
    }
}

fn null_pointer_error() -> Error {
    Error::new(Status::BadArgument, "a pointer is null")
}

/// Returns the model, after checking that there is one, that no count is negative, and that it has `nlev` levels.
fn checked_model(model: Option<&Model>, ncol: c_int, nlev: c_int) -> Result<&Model, Error> {
    let Some(model) = model else { return Err(Error::new(Status::BadArgument, "no model is loaded")) };
    if ncol < 0 || nlev < 0 {
        let message = "a count is negative, or the arrays do not have the same columns and levels";
        return Err(Error::new(Status::BadArgument, message));
    }
    let num_levels = model.pressure().len();
    if num_levels != nlev as usize {
        let message = format!("nlev is {nlev}, and the model has {num_levels} levels; check the layout");
        return Err(Error::new(Status::BadLevels, message));
    }
    Ok(model)
}

/// How the host lays out an array of profiles.
struct ProfileLayout {
    num_columns: usize,
    num_levels: usize,
    columns_fastest: bool,
    top_first: bool,
}

impl ProfileLayout {
    fn new(flags: c_int, num_columns: usize, num_levels: usize) -> Result<Self, Error> {
        if flags & !(COLUMNS_FASTEST | TOP_FIRST) != 0 {
            return Err(Error::new(Status::BadArgument, "the layout is not known"));
        }
        let columns_fastest = flags & COLUMNS_FASTEST != 0;
        Ok(Self { num_columns, num_levels, columns_fastest, top_first: flags & TOP_FIRST != 0 })
    }

    /// Iterates over the host's offset of each value, in the model's order. All are below `num_columns * num_levels`.
    fn offsets(&self) -> impl Iterator<Item = usize> {
        (0..self.num_columns * self.num_levels).map(|index| {
            let column = index / self.num_levels;
            let from_below = index % self.num_levels;
            let level = if self.top_first { self.num_levels - 1 - from_below } else { from_below };
            if self.columns_fastest { level * self.num_columns + column } else { column * self.num_levels + level }
        })
    }

    /// # Safety
    /// `array` has `num_columns * num_levels` values.
    unsafe fn read(&self, array: *const f64) -> Vec<f64> {
        // SAFETY: every offset is within the array.
        self.offsets().map(|offset| unsafe { array.add(offset).read() }).collect()
    }

    /// # Safety
    /// `array` has room for `num_columns * num_levels` values.
    unsafe fn write(&self, array: *mut f64, values: &[f64]) {
        for (offset, &value) in self.offsets().zip(values) {
            // SAFETY: every offset is within the array.
            unsafe { array.add(offset).write(value) };
        }
    }
}

/// Loads the model at `path` into `*model`.
///
/// # Safety
/// `path` is null or ends with a 0, and `model` is null or can be written to.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn temper_physics_load(path: *const c_char, model: *mut *mut Model) -> c_int {
    run_to_status(|| {
        if path.is_null() || model.is_null() {
            return Err(null_pointer_error());
        }
        // SAFETY: `path` is not null, so the caller vouches that it ends with a 0.
        let path = unsafe { CStr::from_ptr(path) };
        let path = path.to_str().map_err(|_| Error::new(Status::BadFile, "the path is not UTF-8"))?;
        let loaded = Model::load(path).map_err(|error| Error::new(Status::BadFile, error))?;
        // SAFETY: `model` is not null, so the caller vouches that it can be written to.
        unsafe { model.write(Box::into_raw(Box::new(loaded))) };
        Ok(())
    })
}

/// Frees a model that [`temper_physics_load`] gave.
#[unsafe(no_mangle)]
pub extern "C" fn temper_physics_free(model: Option<Box<Model>>) {
    drop(model);
}

/// Returns the number of levels, or 0 without a model.
#[unsafe(no_mangle)]
pub extern "C" fn temper_physics_levels(model: Option<&Model>) -> c_int {
    model.map_or(0, |model| model.pressure().len() as c_int)
}

/// Returns the time step of training in seconds, or 0 without a model.
#[unsafe(no_mangle)]
pub extern "C" fn temper_physics_time_step(model: Option<&Model>) -> f64 {
    model.map_or(0.0, Model::time_step)
}

/// Writes the pressure of each level and the mass of its layer.
///
/// # Safety
/// Each array is null or has room for `nlev` values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn temper_physics_grid(
    model: Option<&Model>,
    nlev: c_int,
    pressure: *mut f64,
    layer_mass: *mut f64,
) -> c_int {
    run_to_status(|| {
        let model = checked_model(model, 0, nlev)?;
        if pressure.is_null() || layer_mass.is_null() {
            return Err(null_pointer_error());
        }
        for (out, values) in [(pressure, model.pressure()), (layer_mass, model.layer_mass())] {
            // SAFETY: the model has `nlev` levels, and the array has room for as many values.
            unsafe { out.copy_from(values.as_ptr(), values.len()) };
        }
        Ok(())
    })
}

/// Writes the tendencies of `ncol` columns, and their rain unless `rain` is null.
///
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
    run_to_status(|| {
        let model = checked_model(model, ncol, nlev)?;
        let num_columns = ncol as usize;
        let layout = ProfileLayout::new(layout, num_columns, nlev as usize)?;
        if num_columns == 0 {
            return Ok(());
        }
        if [s, q, sensible, latent, insolation, ds_dt, dq_dt].iter().any(|array| array.is_null()) {
            return Err(null_pointer_error());
        }
        // SAFETY: the profiles are not null, so they have `ncol * nlev` values.
        let [s, q] = [s, q].map(|array| unsafe { layout.read(array) });
        // SAFETY: the fluxes have a value for each column, and the slices are not used once anything is written.
        let [sensible, latent, insolation] =
            [sensible, latent, insolation].map(|array| unsafe { slice::from_raw_parts(array, num_columns) });
        let columns = Columns::new(&s, &q, sensible, latent, insolation);
        let tendencies = model.tendencies(columns, dt).map_err(|error| Error::new(Status::BadValue, error))?;

        // SAFETY: the outputs are not null, so they have room for `ncol * nlev` values.
        unsafe {
            layout.write(ds_dt, &tendencies.s);
            layout.write(dq_dt, &tendencies.q);
        }
        if !rain.is_null() {
            // SAFETY: `rain` has room for a value of each column.
            unsafe { rain.copy_from(tendencies.rain.as_ptr(), num_columns) };
        }
        Ok(())
    })
}

/// Copies this thread's latest error message, cut to fit and ended by a 0, and returns its whole length.
///
/// # Safety
/// `message` is null or has room for `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn temper_physics_error(message: *mut c_char, size: c_int) -> c_int {
    LAST_ERROR.with_borrow(|error| {
        if !message.is_null() && size > 0 {
            let length = error.floor_char_boundary(size as usize - 1);
            let terminated = [&error.as_bytes()[..length], &[0]].concat();
            // SAFETY: these are at most `size` bytes.
            unsafe { message.copy_from(terminated.as_ptr().cast(), terminated.len()) };
        }
        error.len() as c_int
    })
}
