! Column physics that Temper trained, for a host model in Fortran 2003. temper_physics.h gives the units.
!
! Profiles are (ncol, nlev), with level 1 the lowest unless top_first is true. Threads may share one model.
module temper_physics
  use, intrinsic :: iso_c_binding
  implicit none
  private
  public :: temper_model, temper_error

  integer, parameter, public :: temper_ok = 0, temper_bad_argument = 1, temper_bad_file = 2, &
                                temper_bad_levels = 3, temper_bad_value = 4, temper_internal = 5

  type :: temper_model
    type(c_ptr), private :: handle = c_null_ptr
  contains
    procedure :: load, free, levels, time_step, grid, tendencies
  end type

  interface
    integer(c_int) function c_load(path, model) bind(c, name="temper_physics_load")
      import
      character(kind=c_char), intent(in) :: path(*)
      type(c_ptr), intent(inout) :: model
    end function

    subroutine c_free(model) bind(c, name="temper_physics_free")
      import
      type(c_ptr), value :: model
    end subroutine

    integer(c_int) function c_levels(model) bind(c, name="temper_physics_levels")
      import
      type(c_ptr), value :: model
    end function

    real(c_double) function c_time_step(model) bind(c, name="temper_physics_time_step")
      import
      type(c_ptr), value :: model
    end function

    integer(c_int) function c_grid(model, nlev, pressure, layer_mass) bind(c, name="temper_physics_grid")
      import
      type(c_ptr), value :: model
      integer(c_int), value :: nlev
      real(c_double), intent(inout) :: pressure(*), layer_mass(*)
    end function

    integer(c_int) function c_tendencies(model, ncol, nlev, layout, dt, s, q, sensible, latent, insolation, &
                                         ds_dt, dq_dt, rain) bind(c, name="temper_physics_tendencies")
      import
      type(c_ptr), value :: model
      integer(c_int), value :: ncol, nlev, layout
      real(c_double), value :: dt
      real(c_double), intent(in) :: s(*), q(*), sensible(*), latent(*), insolation(*)
      real(c_double), intent(inout) :: ds_dt(*), dq_dt(*), rain(*)
    end function

    integer(c_int) function c_error(message, size) bind(c, name="temper_physics_error")
      import
      character(kind=c_char), intent(out) :: message(*)
      integer(c_int), value :: size
    end function
  end interface

contains

  subroutine load(self, path, status)
    class(temper_model), intent(inout) :: self
    character(len=*), intent(in) :: path
    integer, intent(out) :: status
    type(c_ptr) :: loaded
    loaded = c_null_ptr
    status = c_load(trim(path)//c_null_char, loaded)
    if (status /= temper_ok) return
    call self%free()
    self%handle = loaded
  end subroutine

  subroutine free(self)
    class(temper_model), intent(inout) :: self
    call c_free(self%handle)
    self%handle = c_null_ptr
  end subroutine

  integer function levels(self)
    class(temper_model), intent(in) :: self
    levels = c_levels(self%handle)
  end function

  real(c_double) function time_step(self)
    class(temper_model), intent(in) :: self
    time_step = c_time_step(self%handle)
  end function

  subroutine grid(self, pressure, layer_mass, status)
    class(temper_model), intent(in) :: self
    real(c_double), intent(inout) :: pressure(:), layer_mass(:)
    integer, intent(out) :: status
    status = c_grid(self%handle, merge(size(pressure), -1, size(pressure) == size(layer_mass)), pressure, layer_mass)
  end subroutine

  recursive subroutine tendencies(self, dt, s, q, sensible, latent, insolation, ds_dt, dq_dt, rain, status, top_first)
    class(temper_model), intent(in) :: self
    real(c_double), intent(in) :: dt, s(:, :), q(:, :), sensible(:), latent(:), insolation(:)
    real(c_double), intent(inout) :: ds_dt(:, :), dq_dt(:, :), rain(:)
    integer, intent(out) :: status
    logical, intent(in), optional :: top_first
    integer(c_int) :: ncol, layout

    layout = 1
    if (present(top_first)) layout = merge(3, 1, top_first)
    ! The library answers a negative count with the status and the message for arrays that do not agree.
    ncol = size(s, 1)
    if (any([shape(q), shape(ds_dt), shape(dq_dt)] /= [shape(s), shape(s), shape(s)]) .or. &
        any([size(sensible), size(latent), size(insolation), size(rain)] /= ncol)) ncol = -1
    status = c_tendencies(self%handle, ncol, size(s, 2), layout, dt, s, q, sensible, latent, insolation, &
                          ds_dt, dq_dt, rain)
  end subroutine

  ! This thread's latest error.
  recursive function temper_error() result(message)
    character(len=1024) :: message
    integer :: length
    length = min(c_error(message, len(message)), len(message) - 1)
    message(length + 1:) = ""
  end function

end module
