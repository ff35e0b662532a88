# A user's project: each program as C and as C++, against an installed Convoy.
cmake_minimum_required(VERSION 3.12)
project(user C CXX)

find_package(Convoy 99 QUIET)
if(Convoy_FOUND)
  message(FATAL_ERROR "Convoy ${Convoy_VERSION} passes for a later release")
endif()
find_package(Convoy 0.1 REQUIRED COMPONENTS mpi)

foreach(language c cc)
  add_executable(alone-${language} alone.${language})
  target_link_libraries(alone-${language} Convoy::convoy)
  add_executable(ranks-${language} ranks.${language})
  target_link_libraries(ranks-${language} Convoy::mpi)
endforeach()
