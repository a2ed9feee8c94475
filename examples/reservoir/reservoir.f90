! A reservoir feeds a turbine for 24 hours. Power sells at a price that changes by the hour, and
! water that flows over the dam is lost. The lines that join it to paramserver are marked "bridge".
program reservoir
  implicit none
  real(8), parameter :: capacity = 60
  real(8) :: water, price, release, euros, draw
  integer :: hour, seed, i, n
  integer :: to_learner, from_learner                                   ! bridge
  character(4096) :: text                                               ! bridge

  call get_environment_variable("PARAMSERVER_SEED", text)               ! bridge
  read (text, *) seed                                                   ! bridge
  call get_environment_variable("PARAMSERVER_OBSERVATIONS", text)       ! bridge
  open (newunit=to_learner, file=text, action="write", status="old")    ! bridge
  call get_environment_variable("PARAMSERVER_ACTIONS", text)            ! bridge
  open (newunit=from_learner, file=text, action="read", status="old")   ! bridge

  call random_seed(size=n)
  call random_seed(put=[(ieor(seed, 7919*i), i=1, n)])
  water = 30
  euros = 0
  do hour = 0, 24
    call random_number(draw)
    price = 20 + 80*draw
    write (to_learner, '(*(g0,1x))') merge(1, 0, hour == 24), euros, water, price, hour  ! bridge
    flush (to_learner)                                                  ! bridge
    if (hour == 24) exit
    read (from_learner, *) release                                      ! bridge
    release = min(release, water)
    euros = price*release
    water = min(water - release + 3, capacity)
  end do
end program reservoir
