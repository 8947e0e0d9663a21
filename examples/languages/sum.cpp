// The sum of values in [0, 100] with Laplace noise, for add-remove neighbours at epsilon 1.
//
//   g++ -O2 -o sum examples/languages/sum.cpp
//   dpaudit mechanism --command ./sum --data examples/data/patients.csv --column age --epsilon 1
//
// An argument replaces the noise scale of 100. With `./sum 50` the audit finds too little noise.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <random>
#include <string>
#include <vector>

// The number, or the list of numbers, that follows a key. A JSON library works too.
std::vector<double> numbers_after(const std::string& key, const std::string& line) {
  const char* at = line.c_str() + line.rfind('"' + key + "\":") + key.size() + 3;
  if (*at != '[') return {std::strtod(at, nullptr)};
  std::vector<double> numbers;
  while (*at != ']' && *++at != ']') {
    char* end;
    const double number = std::strtod(at, &end);
    const bool is_null = end == at;
    numbers.push_back(is_null ? NAN : number);
    at = is_null ? at + 4 : end;
  }
  return numbers;
}

int main(int argc, char** argv) {
  const double scale = argc > 1 ? std::atof(argv[1]) : 100.0;
  std::ios::sync_with_stdio(false);
  for (std::string line; std::getline(std::cin, line);) {
    std::mt19937_64 generator(static_cast<unsigned long>(numbers_after("seed", line)[0]));
    std::exponential_distribution<double> exponential(1 / scale);

    double total = 0;
    for (double value : numbers_after("data", line)) {
      if (!std::isnan(value)) total += std::clamp(value, 0.0, 100.0);
    }

    const long size = static_cast<long>(numbers_after("size", line)[0]);
    std::printf("{\"outputs\":[");
    for (long drawn = 0; drawn < size; ++drawn) {
      const double noise = exponential(generator) - exponential(generator);
      std::printf(drawn ? ",%.17g" : "%.17g", total + noise);
    }
    std::printf("]}\n");
    std::fflush(stdout);
  }
}
