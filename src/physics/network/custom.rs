//! A user's own network, written as an ordinary Burn module.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use burn::backend::Autodiff;
use burn::module::AutodiffModule;
use burn::tensor::backend::Backend as BurnBackend;
use burn::tensor::{Device, Tensor};

use super::definition::{Architecture, InitializedNetwork, NetworkDefinition};
use super::interface::{ColumnNetwork, NetworkConfig};
use super::module_parameters::{ModuleParameters, collect_parameters, replace_parameters};
use crate::backend::DefaultBackend;
use crate::optim::NamedTensors;
use crate::train::backends::{Backend, Preferred};
use crate::util::error::{Error, Result};

/// A Burn module to train in place of the built-in network, under a name that is stored with its files.
///
/// ```no_run
/// use temper::Start;
/// use temper::burn::{self, module::Module, nn, tensor::Tensor, tensor::backend::Backend};
/// use temper::physics::{ColumnNetwork, Config, CustomNetwork, Model, NetworkConfig, Trainer};
///
/// #[derive(Module, Debug)]
/// struct LinearPhysics<B: Backend> {
///     linear: nn::Linear<B>,
/// }
///
/// impl<B: Backend> LinearPhysics<B> {
///     fn new(config: &NetworkConfig, device: &B::Device) -> Self {
///         let linear = nn::LinearConfig::new(config.num_inputs, config.num_outputs);
///         Self { linear: linear.with_initializer(nn::Initializer::Zeros).init(device) }
///     }
/// }
///
/// impl<B: Backend> ColumnNetwork<B> for LinearPhysics<B> {
///     fn forward(&self, inputs: Tensor<B, 2>) -> Tensor<B, 2> {
///         self.linear.forward(inputs)
///     }
/// }
///
/// # fn main() -> temper::Result<()> {
/// let config = Config::load("configs/physics.toml", &[])?;
/// let network = CustomNetwork::new("linear", LinearPhysics::new);
/// Trainer::new(&config).with_network(&network).fit("runs/linear", Start::New, &())?;
/// let model = Model::load_with_network("runs/linear", &network)?;
/// # Ok(())
/// # }
/// ```
///
/// Every float `Param` of the module is stored under its path, such as `linear.weight`, and is trained unless it was
/// marked `no_grad`. Nothing else is stored, so all that is drawn at random must be in a `Param`. A `Param` that stands
/// at two paths is trained as two. `train.l2` applies to the parameters whose path ends in `weight`.
///
/// Let the last layer start at zero, so that the first rollouts stay bounded.
pub struct CustomNetwork<B: Backend = Preferred> {
    pub(crate) definition: Arc<dyn NetworkDefinition<B::Burn>>,
}

impl CustomNetwork {
    /// Describes a network for the [`Preferred`] backend, which `init` builds with its initial weights.
    ///
    /// Temper seeds Burn's process-wide random generator with the config's `seed` before it calls `init`. So a seed
    /// always gives the same weights on one backend, unless another thread draws random tensors at that moment.
    pub fn new<M>(
        name: &str,
        init: impl Fn(&NetworkConfig, &Device<DefaultBackend>) -> M + Send + Sync + 'static,
    ) -> Self
    where
        M: AutodiffModule<Autodiff<DefaultBackend>>,
        M: ColumnNetwork<Autodiff<DefaultBackend>> + 'static,
        M::InnerModule: ColumnNetwork<DefaultBackend>,
    {
        Self::new_on(name, init)
    }
}

impl<B: Backend> CustomNetwork<B> {
    /// Describes a network as [`CustomNetwork::new`] does, for the backend `B`.
    pub fn new_on<M>(name: &str, init: impl Fn(&NetworkConfig, &Device<B::Burn>) -> M + Send + Sync + 'static) -> Self
    where
        M: AutodiffModule<Autodiff<B::Burn>> + ColumnNetwork<Autodiff<B::Burn>> + 'static,
        M::InnerModule: ColumnNetwork<B::Burn>,
    {
        Self { definition: Arc::new(ModuleDefinition { name: name.to_owned(), init }) }
    }
}

impl<B: Backend> fmt::Debug for CustomNetwork<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.definition.custom_name().unwrap_or_default();
        f.debug_struct("CustomNetwork").field("name", &name).finish_non_exhaustive()
    }
}

struct ModuleDefinition<F> {
    name: String,
    init: F,
}

/// Held from seeding Burn's process-wide generator until a module's weights are drawn, so that two runs in one process
/// do not take each other's numbers.
static BURN_RNG_LOCK: Mutex<()> = Mutex::new(());

impl<B, M, F> NetworkDefinition<B> for ModuleDefinition<F>
where
    B: BurnBackend,
    M: AutodiffModule<Autodiff<B>> + ColumnNetwork<Autodiff<B>> + 'static,
    M::InnerModule: ColumnNetwork<B>,
    F: Fn(&NetworkConfig, &B::Device) -> M + Send + Sync,
{
    fn custom_name(&self) -> Option<&str> {
        Some(&self.name)
    }

    fn init(&self, config: &NetworkConfig, seed: u64, device: &B::Device) -> Result<InitializedNetwork<B>> {
        let rng_guard = BURN_RNG_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
        B::seed(device, seed);
        let module = (self.init)(config, device);
        let ModuleParameters { specs, values } = collect_parameters(&module);
        drop(rng_guard);

        let location = format!("the custom network `{}`", self.name);
        if !specs.iter().any(|spec| spec.requires_grad) {
            let help = "hold its weights in Burn's layers, or in `Param` fields";
            return Err(Error::input(location, "it has no parameter to train", help));
        }
        if let Some(empty) = specs.iter().find(|spec| spec.num_elements() == 0) {
            return Err(Error::input(location, format!("its parameter `{}` is empty", empty.name), "leave it out"));
        }
        check_output_shape(&module.valid(), config, device, &location)?;
        Ok(InitializedNetwork {
            architecture: Box::new(ModuleArchitecture { template: module }),
            parameter_specs: specs,
            initial_parameters: values,
        })
    }
}

/// Runs the network once, since an output of one row or one column would otherwise be broadcast in silence.
fn check_output_shape<B: BurnBackend>(
    network: &dyn ColumnNetwork<B>,
    config: &NetworkConfig,
    device: &B::Device,
    location: &str,
) -> Result<()> {
    const NUM_COLUMNS: usize = 2;
    let input_shape = [NUM_COLUMNS, config.num_inputs];
    let expected = [NUM_COLUMNS, config.num_outputs];
    let found = network.forward(Tensor::zeros(input_shape, device)).dims();
    if found != expected {
        let problem = format!("it maps inputs of shape {input_shape:?} to {found:?}, and should give {expected:?}");
        return Err(Error::input(location, problem, "return `NetworkConfig::num_outputs` values for each column"));
    }
    Ok(())
}

struct ModuleArchitecture<M> {
    /// The module as `init` built it. Each use gets a clone with other parameters.
    template: M,
}

impl<B, M> Architecture<B> for ModuleArchitecture<M>
where
    B: BurnBackend,
    M: AutodiffModule<Autodiff<B>> + ColumnNetwork<Autodiff<B>> + 'static,
    M::InnerModule: ColumnNetwork<B>,
{
    fn build(&self, parameters: &NamedTensors<B>) -> Box<dyn ColumnNetwork<B>> {
        Box::new(replace_parameters(self.template.valid(), parameters))
    }

    fn build_autodiff(&self, parameters: &NamedTensors<Autodiff<B>>) -> Box<dyn ColumnNetwork<Autodiff<B>>> {
        Box::new(replace_parameters(self.template.clone(), parameters))
    }
}
