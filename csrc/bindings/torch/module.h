// The two ways in which a call reaches back into Python.
#pragma once

#include <string>

namespace ex {

// Raises a UserWarning; throws if the program has made warnings errors.
void warn_in_python(const std::string& message);

// The stable interface drops an exception's text, so the torch tier leaves it with _C.note_failure.
std::string take_noted_failure();

}  // namespace ex
