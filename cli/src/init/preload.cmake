# CMake reads this file before the project's own. It has each call of project() read launchers.cmake.
set(CMAKE_PROJECT_INCLUDE_BEFORE "${CMAKE_CURRENT_LIST_DIR}/launchers.cmake" CACHE FILEPATH "Headroom's compiler launchers")
if(NOT "$CACHE{CMAKE_PROJECT_INCLUDE_BEFORE}" MATCHES "/launchers.cmake")
  message(STATUS "Headroom: CMAKE_PROJECT_INCLUDE_BEFORE is taken. To compile on the farm, have that file include ${CMAKE_CURRENT_LIST_DIR}/launchers.cmake")
endif()
