! Calls the library as a model in Fortran would, with the top level first, and prints what host.c prints.
program host
  use, intrinsic :: iso_c_binding, only: c_double
  use temper_physics
  implicit none
  integer, parameter :: ncol = 3, nlev = 34
  type(temper_model) :: model
  real(c_double), dimension(ncol, nlev) :: s, q, ds, dq
  real(c_double), dimension(ncol) :: sensible, latent, insolation, rain
  real(c_double) :: pressure(nlev), mass(nlev)
  integer :: i, k, status

  call model%load("absent", status)
  if (status /= temper_bad_file .or. index(temper_error(), "no such file") == 0) error stop 1
  call model%load("exported/physics.safetensors", status)
  if (status /= temper_ok .or. model%levels() /= nlev) error stop 2
  call model%grid(pressure, mass, status)
  if (status /= temper_ok .or. abs(sum(mass) * 9.81d0 - 9d4) > 1) error stop 3

  do i = 0, ncol - 1
    sensible(i + 1) = 10 + i
    latent(i + 1) = 100 + 20 * i
    insolation(i + 1) = 400 * i
    do k = 0, nlev - 1
      s(i + 1, nlev - k) = 300 + 1.5d0 * k + i
      q(i + 1, nlev - k) = (33 - k) * (i + 3) / 8192d0
    end do
  end do
  call model%tendencies(900d0, s, q(:2, :), sensible, latent, insolation, ds, dq, rain, status)
  if (status /= temper_bad_argument) error stop 4
  call model%tendencies(900d0, s, q, sensible, latent, insolation, ds, dq, rain, status, top_first=.true.)
  if (status /= temper_ok) error stop 5
  call model%free()
  print "(es26.17e3)", transpose(ds(:, nlev:1:-1)), transpose(dq(:, nlev:1:-1)), rain
end program
