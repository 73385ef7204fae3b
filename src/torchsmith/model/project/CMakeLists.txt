cmake_minimum_required(VERSION 3.18)
project(PROJECT_NAME_ CXX)

set(MODEL MODEL_PATH_ CACHE STRING "The model to test, from `torchsmith model export`")

find_package(Torch REQUIRED)
get_target_property(torch_standard torch CXX_STANDARD)
set(CMAKE_CXX_STANDARD ${torch_standard})

add_library(PROJECT_NAME__model STATIC model.cpp)
target_link_libraries(PROJECT_NAME__model PUBLIC ${TORCH_LIBRARIES})

add_executable(PROJECT_NAME_ main.cpp)
target_link_libraries(PROJECT_NAME_ PRIVATE PROJECT_NAME__model)

enable_testing()
add_executable(PROJECT_NAME__test model_test.cpp)
target_link_libraries(PROJECT_NAME__test PRIVATE PROJECT_NAME__model)

# The test gets the bare name, so it also finds the model on a board, where --include puts it.
get_filename_component(model_path "${MODEL}" ABSOLUTE)
get_filename_component(model_folder "${model_path}" DIRECTORY)
get_filename_component(model_name "${model_path}" NAME)
add_test(NAME matches_python COMMAND PROJECT_NAME__test "${model_name}" WORKING_DIRECTORY "${model_folder}")
