from tests.scorecards import applicants, config_of, write_points

records = applicants


def config(folder):
    return config_of(write_points(folder))
