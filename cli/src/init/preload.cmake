# CMake reads this file before the project's own. It has each call of project() read launchers.cmake, through a file in the
# build directory, so that the build directory still works if this set-up is removed.
set(headroom_hook "${CMAKE_BINARY_DIR}/CMakeFiles/headroom.cmake")
set(headroom_text "include([==[${CMAKE_CURRENT_LIST_DIR}/launchers.cmake]==] OPTIONAL)\n")
if(EXISTS "${headroom_hook}")
  file(READ "${headroom_hook}" headroom_old_text)
endif()
if(NOT "${headroom_text}" STREQUAL "${headroom_old_text}")
  file(WRITE "${headroom_hook}" "${headroom_text}")
endif()
set(CMAKE_PROJECT_INCLUDE_BEFORE "${headroom_hook}" CACHE FILEPATH "A file that each call of project() reads first")
if(NOT "$CACHE{CMAKE_PROJECT_INCLUDE_BEFORE}" STREQUAL "${headroom_hook}")
  message(STATUS "Headroom: CMAKE_PROJECT_INCLUDE_BEFORE is taken. To compile on the farm, have that file include ${CMAKE_CURRENT_LIST_DIR}/launchers.cmake")
endif()
